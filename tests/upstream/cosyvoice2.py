"""Needs a CosyVoice checkout and its Matcha-TTS on PYTHONPATH, with their requirements."""

import tempfile
from pathlib import Path

import torch
from cosyvoice.cli import frontend
from cosyvoice.cli.cosyvoice import CosyVoice2
from hyperpyyaml import load_hyperpyyaml
from scipy.signal import resample_poly
from transformers import Qwen2Config, Qwen2ForCausalLM

from tests import released


def saved(folder, **size):
    base = released.save_cosyvoice2(folder, {}, **size) / "CosyVoice-BlankEN"
    Qwen2ForCausalLM(Qwen2Config.from_pretrained(base)).save_pretrained(folder / "blank")
    (folder / "blank" / "model.safetensors").rename(base / "model.safetensors")
    parts = load_hyperpyyaml((folder / "cosyvoice2.yaml").read_text(), {"qwen_pretrain_path": str(base)})
    shapes = {f"{name}.pt": released.shapes_of(parts[name]) for name in ("llm", "flow", "hift")}
    tts = CosyVoice2(str(released.save_cosyvoice2(folder, shapes, **size)))
    # The same resampler as ours, so that only the models are compared.
    frontend.load_wav = lambda _, rate: torch.from_numpy(resample_poly(released.voice(), rate, 24_000))[None]
    # Upstream's mask has length one beside the cache, which transformers after 4.51 reads wrongly.
    stack, forward = tts.model.llm.llm.model, tts.model.llm.llm.model.forward
    stack.forward = lambda **given: forward(**given | {"attention_mask": None})
    return shapes, tts


def tokens_of(tts, given, **limits):
    names = {name: given[name].clone() for name in ("text", "text_len", "prompt_text", "prompt_text_len")}
    spoken = {
        "prompt_speech_token": given["llm_prompt_speech_token"],
        "prompt_speech_token_len": given["llm_prompt_speech_token_len"],
    }
    return list(tts.model.llm.inference(**names, **spoken, embedding=given["llm_embedding"], **limits))


def main():
    shapes, tts = saved(Path(tempfile.mkdtemp()))
    outputs, prompts, logits, llm = {}, [], [], tts.model.llm
    llm.sampling = lambda scores, *_: int(scores.argmax())
    llm.llm.model.model.register_forward_pre_hook(
        lambda _, __, given: prompts.append(given["inputs_embeds"][0]), with_kwargs=True
    )
    llm.llm_decoder.register_forward_hook(lambda _, __, scores: logits.append(scores[0]))
    for number, text in enumerate(["Hi.", "No [breath] no."]):
        given = tts.frontend.frontend_zero_shot(text, released.VOICE_TEXT, None, 24_000, "")
        prompts.clear()
        logits.clear()
        codes = tokens_of(tts, given)
        tts.model.hift_cache_dict["take"] = None
        torch.manual_seed(0)
        audio = tts.model.token2wav(
            torch.tensor([codes]),
            given["flow_prompt_speech_token"],
            given["prompt_speech_feat"],
            given["flow_embedding"],
            0,
            "take",
            finalize=True,
        )
        found = {"prompt": prompts[0], "logits": torch.stack(logits), "codes": codes, "audio": audio[0, ::16]}
        outputs |= {f"{number} {name}": value for name, value in found.items()}
    reference = {"mels": given["prompt_speech_feat"][0], "speaker": given["flow_embedding"]}
    released.record("cosyvoice2", shapes, outputs | reference)


if __name__ == "__main__":
    main()
