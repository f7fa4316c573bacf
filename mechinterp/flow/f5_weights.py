"""F5-TTS's released weights, in this network's form."""

import torch
from einops import rearrange
from torch import Tensor

from mechinterp.checkpoints.weights import filled, renamed
from mechinterp.flow.dit import DiT
from mechinterp.flow.settings import Architecture

_RENAMES: dict[str, str | None] = {
    r"^(initted|step)$|mel_spec\.|rotary_embed\.inv_freq$": None,
    r"^(ema_model\.)?transformer\.": "",
    r"^time_embed\.time_mlp": "time",
    r"^text_embed\.text_embed": "text.embedding",
    r"^text_embed\.text_blocks": "text.blocks",
    r"\.dwconv\.": ".mix.",
    r"\.(pwconv1|ff\.ff\.0\.0)\.": ".up.",
    r"\.(pwconv2|ff\.ff\.2)\.": ".down.",
    r"\.grn\.gamma": ".gain",
    r"\.grn\.beta": ".offset",
    r"^input_embed\.proj": "context",
    r"^input_embed\.conv_pos_embed\.conv1d\.0": "positions.0",
    r"^input_embed\.conv_pos_embed\.conv1d\.2": "positions.1",
    r"^transformer_blocks": "blocks",
    r"(attn_norm|norm_out)\.linear": "modulation",
    r"\.attn\.to_out\.0": ".attended",
    r"^proj_out": "velocity",
}


def f5_network(checkpoint: dict[str, Tensor], first_release: bool, source: str, dtype: torch.dtype) -> DiT:
    """The shape comes from the weights. They cannot show which release they are from."""
    weights = renamed(checkpoint, _RENAMES)
    head_width = 2 * next((len(value) for key, value in checkpoint.items() if key.endswith("inv_freq")), 32)
    depth = sum(key.endswith("attended.weight") for key in weights)
    for name in (f"blocks.{block}.{{}}.{kind}" for block in range(depth) for kind in ("weight", "bias")):
        query, key, value = (weights.pop(name.format(f"attn.to_{part}")) for part in "qkv")
        # Upstream rotates neighbouring pairs; here a pair is half a head apart, which is quicker.
        paired = rearrange(
            [query, key], "two (head at pair) ... -> (two head pair at) ...", pair=2, at=head_width // 2
        )
        weights[name.format("query_key_value")] = torch.cat([paired, value])
    (features, width), (rows, text_width) = (
        weights["velocity.weight"].shape,
        weights["text.embedding.weight"].shape,
    )
    both = weights["context.weight"]
    weights["noisy.weight"], weights["context.weight"] = (
        both[:, :features].clone(),
        both[:, features:].clone(),
    )
    architecture = Architecture(
        layout=tuple(range(depth)),
        width=width,
        heads=weights["blocks.0.attended.weight"].shape[1] // head_width,
        head_width=head_width,
        feed_forward=len(weights["blocks.0.up.weight"]) // width,
        text_width=text_width,
        text_blocks=sum(key.endswith(".gain") for key in weights),
        text="padded-unmasked" if first_release else "padded",
        rotary_heads=1 if first_release else None,
    )
    return filled(lambda: DiT(architecture, rows - 1, features), weights, source, dtype)
