"""Attention in the form that is quickest on a CPU. It computes the usual function."""

import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.accel.linear import onednn_linear


def attention_by_head(
    query: Float[Tensor, "head query width"],
    key: Float[Tensor, "head key width"],
    value: Float[Tensor, "head key width"],
    scale: float,
) -> Float[Tensor, "query head width"]:
    """Unmasked, through oneDNN, without gradients. One head's whole matrix is in memory at a time."""
    heads = zip((query * scale).contiguous(), key.contiguous(), value.mT.contiguous(), strict=True)
    return torch.stack(
        [onednn_linear(v, None, onednn_linear(k, None, q).softmax(-1)) for q, k, v in heads], 1
    )
