"""Needs qwen-tts 0.1.1, which needs transformers 4.57.3."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from qwen_tts import Qwen3TTSModel
from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model
from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration

from tests import released

MODES = [("english", True), ("auto", True), ("german", False)]


def saved(folder, **size):
    main, codec = released.qwen3_tts_configs(**size)
    shapes = {
        "model.safetensors": released.shapes_of(Qwen3TTSForConditionalGeneration(Qwen3TTSConfig(**main))),
        "speech_tokenizer/model.safetensors": released.shapes_of(
            Qwen3TTSTokenizerV2Model(Qwen3TTSTokenizerV2Config(**codec))
        ),
    }
    return shapes, Qwen3TTSModel.from_pretrained(str(released.save_qwen3_tts(folder, shapes, **size)))


def main():
    shapes, tts = saved(Path(tempfile.mkdtemp()))
    clone = tts.create_voice_clone_prompt((released.voice(), 24_000), released.VOICE_TEXT)
    outputs, steps = {"reference": clone[0].ref_code}, []
    talker = tts.model.talker
    talker.model.register_forward_pre_hook(
        lambda _, __, given: steps.append(given["inputs_embeds"][0]), with_kwargs=True
    )
    talker.codec_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0, -1, :48]))
    generate = tts.model.generate

    def noting(**given):
        made = generate(**given)
        steps.append(made[0][0])
        return made

    tts.model.generate = noting
    for language, streaming in MODES:
        for number, text in enumerate(released.TEXTS):
            steps.clear()
            (audio,), _ = tts.generate_voice_clone(
                text, language, voice_clone_prompt=clone, non_streaming_mode=not streaming, max_new_tokens=13,
                do_sample=False, subtalker_dosample=False, repetition_penalty=1.5,
            )  # fmt: skip
            found = {
                "prompt": steps[0],
                "logits": torch.stack(steps[1:-1:2]),
                "codes": steps[-1],
                "audio": audio[-1920 * len(steps[-1]) :: 16],
            }
            outputs |= {f"{language} {number} {name}": value for name, value in found.items()}
    long = torch.from_numpy(np.random.default_rng(0).integers(32, size=(310, 4)))
    (audio,), _ = tts.model.speech_tokenizer.decode([{"audio_codes": torch.cat([clone[0].ref_code, long])}])
    released.record(
        "qwen3-tts", shapes, outputs | {"long audio": audio[1920 * len(clone[0].ref_code) :: 211]}
    )


if __name__ == "__main__":
    main()
