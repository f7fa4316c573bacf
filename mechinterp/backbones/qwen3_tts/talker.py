"""The networks in Qwen3-TTS's main weights file."""

from types import SimpleNamespace
from typing import Any

from torch import nn
from transformers import Qwen3Config, Qwen3Model
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

RENAMES: dict[str, str | None] = {
    r"^talker\.model\.codec_embedding": "stack.embed_tokens",
    r"^talker\.model\.text_embedding": "text.0",
    r"^talker\.text_projection\.linear_fc1": "text.1",
    r"^talker\.text_projection\.linear_fc2": "text.3",
    r"^talker\.model": "stack",
    r"^talker\.codec_head": "head",
    r"^talker\.code_predictor\.model\.codec_embedding": "later_embeddings",
    r"^talker\.code_predictor\.model": "predictor",
    r"^talker\.code_predictor\.lm_head": "later_heads",
    r"^talker\.code_predictor\.small_to_mtp_projection": "narrow",
}
_SHAPE = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    hidden_act max_position_embeddings rms_norm_eps attention_bias
""".split()  # noqa: SIM905
# The released configs state only the first two.
SPEAKER_DEFAULTS = {
    "enc_dim": 1024,
    "sample_rate": 24_000,
    "mel_dim": 128,
    "enc_channels": [512, 512, 512, 512, 1536],
    "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1],
    "enc_attention_channels": 128,
    "enc_res2net_scale": 8,
    "enc_se_channels": 128,
}


def _qwen3(config: dict[str, Any]) -> Qwen3Model:
    # The talker's three rotary axes always hold the same position, so plain rotary is the same.
    rotary = {"rope_type": "default", "rope_theta": float(config["rope_theta"])}
    head_width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return Qwen3Model(
        Qwen3Config(**{key: config[key] for key in _SHAPE}, head_dim=head_width, rope_parameters=rotary)
    )


class Qwen3Tts(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        talker = config["talker_config"]
        depth = talker["code_predictor_config"]
        width, text_width = talker["hidden_size"], talker["text_hidden_size"]
        self.stack, self.predictor = _qwen3(talker), _qwen3(depth)
        del self.predictor.embed_tokens
        self.head = nn.Linear(width, talker["vocab_size"], bias=False)
        self.text = nn.Sequential(
            nn.Embedding(talker["text_vocab_size"], text_width),
            nn.Linear(text_width, text_width),
            nn.SiLU(),
            nn.Linear(text_width, width),
        )
        later = range(talker["num_code_groups"] - 1)
        self.later_embeddings = nn.ModuleList(nn.Embedding(depth["vocab_size"], width) for _ in later)
        self.later_heads = nn.ModuleList(
            nn.Linear(depth["hidden_size"], depth["vocab_size"], bias=False) for _ in later
        )
        self.narrow = (
            nn.Identity() if depth["hidden_size"] == width else nn.Linear(width, depth["hidden_size"])
        )
        self.speaker_encoder = ECAPA_TimeDelayNet(
            SimpleNamespace(**SPEAKER_DEFAULTS | config["speaker_encoder_config"])
        )
