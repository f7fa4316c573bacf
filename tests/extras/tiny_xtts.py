import string

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from TTS.tts.configs.xtts_config import XttsArgs, XttsConfig
from TTS.tts.layers.xtts.tokenizer import VoiceBpeTokenizer
from TTS.tts.models.xtts import Xtts

from tests import released


def save_xtts(folder, width=32, layers=3, frames=40):
    folder.mkdir(exist_ok=True)
    special = ["[STOP]", "[UNK]", "[SPACE]", "[START]", "[en]"]
    symbols = [*special, *string.ascii_lowercase, *".,-'?!", "er", "th"]
    tokenizer = Tokenizer(
        models.BPE({s: i for i, s in enumerate(symbols)}, [("e", "r"), ("t", "h")], unk_token="[UNK]")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "vocab.json"))
    arguments = XttsArgs(
        gpt_layers=layers, gpt_n_model_channels=width, gpt_n_heads=4, decoder_input_dim=width,
        gpt_max_audio_tokens=frames + 3, gpt_num_audio_tokens=66, gpt_start_audio_token=64,
        gpt_stop_audio_token=65,
        gpt_use_perceiver_resampler=True,
    )  # fmt: skip
    config = XttsConfig(model_args=arguments, temperature=0.75, repetition_penalty=5.0)
    config.save_json(str(folder / "config.json"))
    model = Xtts(config)
    model.tokenizer = VoiceBpeTokenizer(folder / "vocab.json")
    model.init_models()
    shapes = {name: shape for name, shape in released.shapes_of(model).items() if "torch_spec" not in name}
    weights = released.weights_of(shapes) | {"mel_stats": torch.ones(80)}
    torch.save({"model": model.state_dict() | weights}, folder / "model.pth")
    return folder


def upstream_xtts(folder):
    config = XttsConfig()
    config.load_json(str(folder / "config.json"))
    model = Xtts(config)
    model.load_checkpoint(config, folder)
    model.eval()
    return model
