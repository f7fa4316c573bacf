"""Generating items of mixed lengths, against transformers' `generate`."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import mechinterp as mi
from benchmarks.harness import SMOLLM, against, agree, measured, say
from benchmarks.limits import decoding_floor

SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.95}


def upstream(model, texts, budget, **options):
    """One left-padded batch."""
    rows = [torch.tensor(model.prompt(text).penalised, device=model.device) for text in texts]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    output = model.lm.generate(
        ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=budget, pad_token_id=0,
        eos_token_id=model.stop_ids.tolist() or None, **options,
    )  # fmt: skip
    return output[:, ids.shape[1] :]


def sampled_like(model):
    sampling = model.sampling
    return (
        {"do_sample": True, "temperature": sampling.temperature, "top_k": sampling.top_k}
        if sampling.temperature
        else {}
    )


def compare(label, model, texts, budgets, one_at_a_time=True):
    greedy = [take.frames.tolist() for take in mi.generate(model, texts[:4], max_frames=16, temperature=0)]
    expected = upstream(model, texts[:4], 16, do_sample=False).tolist()
    ours = measured(lambda: mi.generate(model, texts, max_frames=budgets, **SAMPLING))
    # The peers make as many frames as we did, so that sampling luck does not change the work.
    lengths = [len(take.frames) for take in ours.result]

    def peer(chosen, length):
        return upstream(model, chosen, length, min_new_tokens=length, do_sample=True, **SAMPLING)

    say(
        f"{label}, {sum(lengths)} frames: {ours}; at this machine's best, "
        f"{decoding_floor(model, lengths):.2g} s"
    )
    agree(
        "greedy frames",
        all(mine == theirs[: len(mine)] for mine, theirs in zip(greedy, expected, strict=True)),
    )
    against("one padded batch", measured(lambda: peer(texts, max(lengths))), ours, 3)
    if one_at_a_time:
        singly = measured(lambda: [peer([text], length) for text, length in zip(texts, lengths, strict=True)])
        against("one at a time", singly, ours, 6)


def main():
    rng, words = np.random.default_rng(0), mi.items(families=["word_rep", "control_word"])
    for name, count in (SMOLLM, 24), ("openai-community/gpt2", 24), (SMOLLM, 240):
        model = mi.load(f"text:{name}")
        model.stop_ids = model.stop_ids[:0]  # the budgets set the lengths
        texts = [item.text for item in rng.choice(mi.items(["core", "period"]), count, replace=False)]
        compare(
            f"{name}, {count} items of 16 to 128 frames",
            model,
            texts,
            rng.integers(16, 129, count),
            count == 24,
        )
    compare("demo, 114 word items", mi.load("demo"), [item.text for item in words], 1000)
