"""One side of `families`: python -m benchmarks.family_loops upstream|ours FAMILY FOLDER.

Upstream saves the checkpoint. Stops are barred on both sides, so the budgets set the lengths. Each
prints its seconds, and a few greedy outputs to compare.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import timed
from tests import released

WIDTH, LAYERS, CHECKED = 384, 8, 6
_rng = np.random.default_rng(0)
TEXTS = [f"The dog was {'very ' * count}big." for count in _rng.integers(1, 12, 12)]
BUDGETS = _rng.integers(12, 73, 12).tolist()
DEPTH = {"width": WIDTH, "layers": LAYERS, "depth_layers": 2, "codebooks": 16}
F5_SMALL = {"dim": 768, "depth": 18, "heads": 12, "ff_mult": 2, "text_dim": 512, "conv_layers": 4}
F5_FRAMES, F5_STEPS = [260, 330, 470, 520], 2


def _bar(head, stops):
    head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.as_tensor(stops), -100))


def _loops(generate, batched):
    times = {
        "one at a time": timed(
            lambda: [generate([text], budget) for text, budget in zip(TEXTS, BUDGETS, strict=True)]
        )[0]
    }
    return times | ({"one padded batch": timed(lambda: generate(TEXTS, max(BUDGETS)))[0]} if batched else {})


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
    return times | {"check": upstream(model, TEXTS[:1], CHECKED)[0].tolist()}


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

    return _loops(generate, True) | {"check": generate(TEXTS[:1], CHECKED, False)[0, :, 0].tolist()}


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

    return _loops(generate, False) | {"check": generate(TEXTS, CHECKED, False)[0].tolist()}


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

    return _loops(generate, True) | {"check": generate(TEXTS[:1], CHECKED, False)[0][:, 0].tolist()}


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
    return times | {"check": generate(TEXTS, CHECKED)}


def f5(folder):
    from mechinterp.backbones.protocol import Line
    from tests.upstream.f5 import loaded, saved

    saved(folder, F5_SMALL)
    model, prompt = loaded(folder, F5_SMALL), torch.from_numpy(released.voice())[None]

    def sample(text, frames):
        seed, options = Line(text, 0).noise_seed, {"cfg_strength": 2, "sway_sampling_coef": -1}
        return model.sample(
            prompt, [list(f"Hi. {text}")], 121 + frames, steps=F5_STEPS, seed=seed, **options
        )[0]

    seconds, made = timed(lambda: [sample(*pair) for pair in zip(TEXTS, F5_FRAMES, strict=False)])
    return {"one at a time": seconds, "check": made[0][0, -1, :CHECKED].tolist()}


def our_flow(folder):
    import mechinterp as mi
    from mechinterp.flow.model import AudioPrompt

    model = mi.load(f"f5:{folder}", "cpu")
    prompt = AudioPrompt(model.flow.features.encode(torch.from_numpy(released.voice())), 121, "Hi. ", 1)
    pairs = zip(TEXTS, F5_FRAMES, strict=False)
    said = [model.flow.utterance(text, prompt, frames, mi.Line(text, 0).noise_seed) for text, frames in pairs]
    seconds, batches = timed(lambda: list(model.flow.generate(said, model.sampling.updated(steps=F5_STEPS))))
    return {
        "seconds": seconds,
        "check": next(batch[0] for batch in batches if 0 in batch)[-1, :CHECKED].tolist(),
    }


def ours(family, folder):
    import mechinterp as mi

    clip = released.save_voice(folder, 22_050 if family == "xtts" else 24_000)
    voice = {} if family in ("llasa", "csm") else {"voice": clip, "voice_text": released.VOICE_TEXT}
    model = mi.load(f"{family}:{folder}", "cpu", **voice)
    if family != "csm":
        _bar(model.head, model.stop_ids)
    (greedy,) = mi.generate(model, TEXTS[0], max_frames=CHECKED, temperature=0, repetition_aware=None)
    seconds, takes = timed(lambda: mi.generate(model, TEXTS, max_frames=BUDGETS))
    assert [len(take.frames) for take in takes] == BUDGETS
    return {"seconds": seconds, "check": greedy.frames.reshape(CHECKED, -1)[:, 0].tolist()}


if __name__ == "__main__":
    side, family, folder = *sys.argv[1:3], Path(sys.argv[3])
    torch.set_grad_enabled(False)
    if side == "upstream":
        print(json.dumps(globals()[family.replace("-", "_")](folder)))
    else:
        print(json.dumps(our_flow(folder) if family == "f5" else ours(family, folder)))
