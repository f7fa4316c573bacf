"""wav2vec 2.0 and WavLM weights in fairseq's layout, as transformers models."""

from typing import Any

from torch import Tensor

from mechinterp.checkpoints.weights import renamed

_RENAMES: dict[str, str | None] = {
    r"^mask_emb$": None,
    r"^(feature_extractor\.conv_layers\.\d+)\.0\.": r"\1.conv.",
    r"^(feature_extractor\.conv_layers\.\d+)\.2(\.1)?\.": r"\1.layer_norm.",
    r"^layer_norm": "feature_projection.layer_norm",
    r"^post_extract_proj": "feature_projection.projection",
    r"pos_conv\.0\.weight_g": "pos_conv_embed.conv.parametrizations.weight.original0",
    r"pos_conv\.0\.weight_v": "pos_conv_embed.conv.parametrizations.weight.original1",
    r"pos_conv\.0": "pos_conv_embed.conv",
    r"self_attn_layer_norm": "layer_norm",
    r"self_attn\.": "attention.",
    r"fc1": "feed_forward.intermediate_dense",
    r"fc2": "feed_forward.output_dense",
    r"grep_linear": "gru_rel_pos_linear",
    r"grep_a": "gru_rel_pos_const",
    r"relative_attention_bias": "rel_attn_embed",
}
_HEAD_WIDTH = 64


def converted(fairseq: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights under transformers' names, and the config that their shapes imply."""
    weights = renamed(fairseq, _RENAMES)
    width, channels = weights["feature_projection.projection.weight"].shape
    large = "feature_extractor.conv_layers.1.layer_norm.weight" in weights
    return weights, {
        "hidden_size": width,
        "num_attention_heads": width // _HEAD_WIDTH,
        "num_hidden_layers": sum(key.endswith("output_dense.weight") for key in weights),
        "intermediate_size": len(weights["encoder.layers.0.feed_forward.intermediate_dense.weight"]),
        "conv_dim": (channels,) * 7,
        "conv_bias": "feature_extractor.conv_layers.0.conv.bias" in weights,
        "feat_extract_norm": "layer" if large else "group",
        "do_stable_layer_norm": large,
        "mask_time_prob": 0.0,
    }
