"""The GPU targets, on random weights in the real shapes. Nothing is downloaded.

Without a GPU it runs tiny shapes on the CPU, which shows only that it works.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from safetensors.torch import save_file

import mechinterp as mi
from benchmarks import flow
from benchmarks.generate import upstream
from benchmarks.harness import at_least, at_most, measured, say
from benchmarks.limits import bandwidth
from mechinterp.backbones.qwen3_tts.talker import Qwen3Tts
from mechinterp.engine import batching
from mechinterp.engine.teacher import sequence_of
from tests import released, tiny

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
_LLASA = {
    "vocab_size": 193_800,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
LLAMAS = {
    "Llasa-1B": _LLASA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "Llasa-8B": _LLASA | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
}
_QWEN = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
TINY = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
GENERATIONS, CAPTURES, LONGEST = (540, 136, 2048) if ON_GPU else (6, 4, 16)


def llama(shape, folder):
    with torch.device(DEVICE):
        tf.AutoModelForCausalLM.from_config(tf.LlamaConfig(**shape), dtype=torch.bfloat16).save_pretrained(
            folder
        )
    tiny.byte_tokenizer().save_pretrained(folder)
    model = mi.load(f"text:{folder}", DEVICE)
    model.stop_ids = model.stop_ids[:0]
    return model


def qwen3_tts(folder):
    """The real talker and code predictor, with a tiny codec, which is not timed."""
    codec = released.recorded("qwen3-tts")[0]["speech_tokenizer/model.safetensors"]
    for marker, layers in ("rvq_rest.vq.layers.", 15), ("acoustic_residual_vector_quantizer.layers.", 17):
        codec |= {
            k.replace(f"{marker}0.", f"{marker}{i}."): v
            for k, v in codec.items()
            if f"{marker}0." in k
            for i in range(layers)
        }
    released.save_qwen3_tts(folder, {"speech_tokenizer/model.safetensors": codec}, codebooks=16)
    config = json.loads((folder / "config.json").read_text())
    if ON_GPU:
        config["talker_config"] |= _QWEN | {
            "num_hidden_layers": 28,
            "vocab_size": 3072,
            "codec_eos_token_id": 2150,
        }
        config["talker_config"]["code_predictor_config"] |= _QWEN | {
            "num_hidden_layers": 5,
            "vocab_size": 2048,
        }
        config["speaker_encoder_config"]["enc_dim"] = 1024
    (folder / "config.json").write_text(json.dumps(config))
    save_file(Qwen3Tts(config).state_dict(), folder / "model.safetensors")
    model = mi.load(f"qwen3-tts:{folder}", DEVICE)
    # Not a torch hook, which would take the model off its fast path.
    logits = model.logits
    model.logits = lambda hidden: logits(hidden).index_fill(-1, model.stop_ids, -100)
    return model


def generation(model, name):
    texts = [item.text[::4] for item in mi.items() * 3][:GENERATIONS]  # bytes, as many as real tokens
    longest = LONGEST // 4 if name == "Qwen3-TTS-0.6B" else LONGEST  # 12.5 frames a second, not 50
    budgets = np.random.default_rng(0).integers(longest // 8 + 1, longest + 1, len(texts))
    options = {"temperature": 0.8, "top_k": 50}
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    ours, _, takes = measured(lambda: mi.generate(model, texts, max_frames=budgets, **options))
    weights = sum(weight.nbytes for part in model.stepping_parts for weight in part.parameters())
    # At best, full batches read the weights once a step, and each frame reads its own row's cache.
    steps, cache = (
        max(budgets.max(), budgets.sum() / 256),
        batching.cache_bytes(model) * 2 / 3 * (budgets**2 / 2).sum(),
    )
    say(f"{name}: {len(texts)} generations, {budgets.sum()} frames in {ours:.1f} s")
    if ON_GPU:
        say(f"  peak on the device: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    at_least(
        "share of the memory-bandwidth limit", (steps * weights + cache) / bandwidth(DEVICE) / ours, 0.5, ""
    )
    if hasattr(model, "lm"):
        size = max(1, min(256, batching.rows_that_fit(model, 2 * batching.cache_bytes(model) * longest)))
        groups = [
            (texts[at : at + size], int(budgets[at : at + size].max())) for at in range(0, len(texts), size)
        ]
        theirs, *_ = measured(
            lambda: [upstream(model, *group, do_sample=True, **options) for group in groups]
        )
        at_least(f"against batched generate ({theirs:.1f} s)", theirs / ours, 4)
    return takes


def capture(model, takes, folder):
    layers = range(0, len(model.blocks), 4 if len(model.blocks) > 16 else 1)
    ours, _, path = measured(lambda: mi.record(model, takes, folder / "states.h5", [*layers[:-1], -1], [-1]))
    with torch.inference_mode():
        bare, *_ = measured(
            lambda: [
                len(model.stack(inputs_embeds=sequence_of(model, t)[1][None], use_cache=False)) for t in takes
            ]
        )
    size, block = path.stat().st_size, os.urandom(1 << 20)
    path.unlink()

    def write():
        with (folder / "plain").open("wb") as file:
            file.writelines([block] * (size >> 20))
            os.fsync(file.fileno())

    disk = measured(write).seconds
    at_most(
        f"capture of {len(takes)} ({ours:.1f} s; bare pass {bare:.1f} s, disk {disk:.1f} s)",
        ours / max(bare, disk),
        1.25,
    )


def main():
    say(
        torch.cuda.get_device_name()
        if ON_GPU
        else "No GPU: tiny shapes on the CPU. These figures mean nothing."
    )
    for name in (*LLAMAS, "Qwen3-TTS-0.6B"):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            model = llama(LLAMAS[name] if ON_GPU else TINY, folder) if name in LLAMAS else qwen3_tts(folder)
            capture(model, generation(model, name)[:CAPTURES], folder)
            del model
    if ON_GPU and flow.has_upstream():
        flow.sampling(200, 32)
