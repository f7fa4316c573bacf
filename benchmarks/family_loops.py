"""One side of `families`: python -m benchmarks.family_loops upstream|ours FAMILY FOLDER ITEMS.

Upstream saves the checkpoint. Stops are barred on both sides, so the budgets set the lengths. Each
prints a few greedy codes to compare, and its times.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import measured
from tests import released

WIDTH, LAYERS, CHECKED, ITEMS = 384, 8, 6, int(sys.argv[4])
_rng = np.random.default_rng(0)
# Random words, so that we gain little from shared openings.
TEXTS = [
    " ".join(_rng.choice(["the", "dog", "was", "very", "big"], count)) + "."
    for count in _rng.integers(5, 16, ITEMS)
]
BUDGETS = _rng.integers(12, 73, ITEMS).tolist()
DEPTH = {"width": WIDTH, "layers": LAYERS, "depth_layers": 2, "codebooks": 16}


def _bar(head, stops):
    head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.as_tensor(stops), -100))


def _loops(generate, batched):
    """Where upstream can batch, that is its faster way, and the only one timed on many items."""
    loops = {"one padded batch": lambda: generate(TEXTS, max(BUDGETS))} if batched else {}
    if ITEMS < 100 or not batched:
        loops["one at a time"] = lambda: [generate([text], n) for text, n in zip(TEXTS, BUDGETS, strict=True)]
    return {name: measured(loop)[:2] for name, loop in loops.items()}


def llasa(folder):
    import transformers as tf

    import mechinterp as mi
    from benchmarks.generate import upstream
    from tests import tiny

    tiny.save_llasa(folder)
    shape = {
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "intermediate_size": 4 * WIDTH,
        "vocab_size": 16_384,
    }
    tf.LlamaForCausalLM(tf.LlamaConfig(hidden_size=WIDTH, num_hidden_layers=LAYERS, **shape)).save_pretrained(
        folder
    )
    model = mi.load(f"llasa:{folder}", "cpu")
    _bar(model.head, model.stop_ids)
    times = _loops(
        lambda texts, budget: upstream(model, texts, budget, do_sample=True, temperature=0.8), True
    )
    return upstream(model, TEXTS[:1], CHECKED)[0].tolist(), times


def csm(folder):
    import transformers as tf

    from tests import tiny

    model = tf.CsmForConditionalGeneration.from_pretrained(tiny.save_csm(folder, **DEPTH))
    processor = tf.AutoProcessor.from_pretrained(folder)

    def generate(texts, budget, sample=True):
        inputs = processor([f"<|begin|>[0]{text}<|end|>" for text in texts])
        return model.generate(
            **inputs, max_new_tokens=budget, do_sample=sample, depth_decoder_do_sample=sample
        )

    return generate(TEXTS[:1], CHECKED, False)[0, :, 0].tolist(), _loops(generate, True)


def xtts(folder):
    from tests.extras.tiny_xtts import save_xtts, upstream_xtts

    model = upstream_xtts(save_xtts(folder, WIDTH, LAYERS, max(BUDGETS)))
    latents = model.get_gpt_cond_latents(torch.from_numpy(released.voice(22_050))[None], 22_050, 12, 4)
    _bar(model.gpt.mel_head, [65])

    def generate(texts, budget, sample=True):
        model.gpt.max_gen_mel_tokens, ids = (
            budget,
            torch.tensor([model.tokenizer.encode(texts[0].lower(), "en")]),
        )
        return model.gpt.generate(
            latents, ids, do_sample=sample, temperature=0.75, top_p=0.85, repetition_penalty=5.0
        )

    return generate(TEXTS, CHECKED, False)[0].tolist(), _loops(generate, False)


def qwen3_tts(folder):
    from tests.upstream.qwen3_tts import saved

    tts = saved(folder, **DEPTH)[1]
    clone = tts.create_voice_clone_prompt((released.voice(), 24_000), released.VOICE_TEXT)
    _bar(tts.model.talker.codec_head, [42])

    def generate(texts, budget, sample=True):
        return tts.model.generate(
            tts._tokenize_texts([tts._build_assistant_text(text) for text in texts]),
            ref_ids=tts._tokenize_texts([tts._build_ref_text(released.VOICE_TEXT)] * len(texts)),
            voice_clone_prompt=tts._prompt_items_to_voice_clone_prompt(clone * len(texts)),
            languages=["english"] * len(texts),
            max_new_tokens=budget + 1,
            do_sample=sample,
            subtalker_dosample=sample,
        )[0]

    return generate(TEXTS[:1], CHECKED, False)[0][:, 0].tolist(), _loops(generate, True)


def cosyvoice2(folder):
    from tests.upstream.cosyvoice2 import saved, tokens_of

    tts = saved(folder, width=WIDTH, layers=LAYERS)[1]
    given = {
        text: tts.frontend.frontend_zero_shot(text, released.VOICE_TEXT, None, 24_000, "") for text in TEXTS
    }
    _bar(tts.model.llm.llm_decoder, [61, 62, 63])

    def generate(texts, budget):
        return tokens_of(
            tts, given[texts[0]], max_token_text_ratio=(budget + 0.5) / int(given[texts[0]]["text_len"])
        )

    times = _loops(generate, False)
    tts.model.llm.sampling = lambda scores, *_: int(scores.argmax())
    return generate(TEXTS, CHECKED), times


def ours(family, folder):
    import mechinterp as mi

    clip = released.save_voice(folder, 22_050 if family == "xtts" else 24_000)
    voice = {} if family in ("llasa", "csm") else {"voice": clip, "voice_text": released.VOICE_TEXT}
    model = mi.load(f"{family}:{folder}", "cpu", **voice)
    if family != "csm":
        # Not a torch hook, which would take the model off its fast path.
        logits = model.logits
        model.logits = lambda hidden: logits(hidden).index_fill(-1, model.stop_ids, -100)
    (greedy,) = mi.generate(model, TEXTS[0], max_frames=CHECKED, temperature=0, repetition_aware=None)
    *measure, takes = measured(lambda: mi.generate(model, TEXTS, max_frames=BUDGETS))
    assert [len(take.frames) for take in takes] == BUDGETS
    return greedy.frames.reshape(CHECKED, -1)[:, 0].tolist(), measure


if __name__ == "__main__":
    side, family, folder = *sys.argv[1:3], Path(sys.argv[3])
    torch.set_grad_enabled(False)
    print(
        json.dumps(
            globals()[family.replace("-", "_")](folder) if side == "upstream" else ours(family, folder)
        )
    )
