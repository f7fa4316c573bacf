"""Attention and convolution in the forms that are quickest on a CPU. They compute the usual functions."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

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


def channels_last(
    conv: nn.Conv1d, weight: Float[Tensor, "outputs inputs 1 tap"], x: Float[Tensor, "item width frame"]
) -> Float[Tensor, "item width frame"]:
    """`conv` with this weight, on an `x` whose frames are rows in memory. conv1d would transpose it twice."""
    return nn.functional.conv2d(
        x[:, :, None], weight, conv.bias, 1, (0, int(conv.padding[0])), 1, conv.groups
    )[:, :, 0]
