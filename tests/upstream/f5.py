"""Needs f5-tts 1.1.22."""

import tempfile
from pathlib import Path

import soundfile
import torch
from f5_tts.infer import utils_infer
from f5_tts.model import DiT
from f5_tts.model.utils import convert_char_to_pinyin
from vocos import Vocos
from vocos.feature_extractors import MelSpectrogramFeatures
from vocos.heads import ISTFTHead
from vocos.models import VocosBackbone

from mechinterp.backbones.protocol import Line
from tests import released

TINY = {"dim": 32, "depth": 3, "heads": 2, "dim_head": 8, "ff_mult": 2, "text_dim": 24, "conv_layers": 2}
VARIANTS = {"F5TTS_v1_Base": {}, "F5TTS_Base": {"text_mask_padding": False, "pe_attn_head": 1}}
SPELLINGS = [
    *released.TEXTS,
    "The sixth sick sheikh's sheep; \u201cwe'll\u201d see\u2014(really),okay?Yes: 3.14 or 20% e.g. "
    "caf\u00e9s",
    "Well--so... na\u00efve a/bc 12:30 R&D U.S.A. wait...what -ab big.The",
]


def saved(folder, size):
    vocos = Vocos(MelSpectrogramFeatures(), VocosBackbone(100, 24, 40, 2), ISTFTHead(24, 1024, 256, "center"))
    dit = released.shapes_of(DiT(**size, text_num_embeds=len(released.F5_SYMBOLS)))
    shapes = {
        "dit": {f"transformer.{name}": shape for name, shape in dit.items()},
        "vocos": released.shapes_of(vocos),
    }
    released.save_f5(folder, shapes)
    vocos.load_state_dict(torch.load(folder / "vocos" / "pytorch_model.bin", weights_only=True))
    return shapes, vocos.eval()


def loaded(folder, settings):
    return utils_infer.load_model(
        DiT, settings, str(folder / "model_7.safetensors"), vocab_file=str(folder / "vocab.txt")
    )


def main():
    shapes, vocos = saved(folder := Path(tempfile.mkdtemp()), TINY)
    clip, said = utils_infer.preprocess_ref_audio_text(
        str(released.save_voice(folder, quiet_s=0.2)), released.VOICE_TEXT
    )
    audio = torch.from_numpy(soundfile.read(clip, dtype="float32")[0])[None]
    outputs = {
        "spelt": ["".join(symbols) for symbols in convert_char_to_pinyin(SPELLINGS)],
        "texts": SPELLINGS,
    }
    for variant, settings in VARIANTS.items():
        model = loaded(folder, TINY | settings)
        for number, text in enumerate(released.TEXTS):
            torch.manual_seed(Line(text, 0).noise_seed)
            made = utils_infer.infer_batch_process(
                (audio, 24_000), said, [text], model, vocos, progress=None, nfe_step=4
            )
            outputs[f"{variant} {number}"] = next(made)[0][::32]
    released.record("f5", shapes, outputs)


if __name__ == "__main__":
    main()
