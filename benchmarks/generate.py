"""Generating items of mixed lengths, against transformers' `generate`."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import mechinterp as mi
from benchmarks.harness import SMOLLM, at_least, say, timed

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


def compare(label, model, texts, budgets, one_at_a_time=True):
    greedy = mi.generate(model, texts[:4], max_frames=8, temperature=0)
    agree = [take.frames.tolist() for take in greedy] == upstream(
        model, texts[:4], 8, do_sample=False
    ).tolist()
    ours, takes = timed(lambda: mi.generate(model, texts, max_frames=budgets, **SAMPLING))
    # The peers make as many frames as we did, so that sampling luck does not change the work.
    lengths = [len(take.frames) for take in takes]

    def peer(chosen, length):
        return upstream(model, chosen, length, min_new_tokens=length, do_sample=True, **SAMPLING)

    padded, _ = timed(lambda: peer(texts, max(lengths)))
    say(f"{label}: {sum(lengths)} frames; ours {ours:.1f} s, padded {padded:.1f} s; greedy agrees: {agree}")
    at_least("against one padded batch", padded / ours, 3)
    if one_at_a_time:
        single, _ = timed(lambda: [peer([text], length) for text, length in zip(texts, lengths, strict=True)])
        at_least(f"against one at a time ({single:.1f} s)", single / ours, 6)


def main():
    rng, words = np.random.default_rng(0), mi.items(families=["word_rep", "control_word"])
    for name, count in (SMOLLM, 24), ("openai-community/gpt2", 24), ("openai-community/gpt2", 240):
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
