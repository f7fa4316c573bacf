"""Float32 linear layers through oneDNN on x86 processors.

PyTorch sends float32 matrix products to MKL, which leaves half of an AMD core idle and repacks the
weights on every decode step. oneDNN ships in the same wheel and does the same arithmetic.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mechinterp.compute.device import free_bytes

# Below this many weights, oneDNN's call overhead outweighs its faster kernel.
MIN_WEIGHTS = 100_000
_TYPICAL_ROWS = 16


def onednn_applies(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )


def onednn_linear(
    weight: Float[Tensor, "outputs inputs"],
    bias: Float[Tensor, " outputs"] | None,
    x: Float[Tensor, "*rows inputs"],
) -> Float[Tensor, "*rows outputs"]:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def packed(weight: Float[Tensor, "outputs inputs"]) -> Tensor:
    """A copy in oneDNN's own layout, which only `onednn_linear` can read."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def joined_linear(layers: Sequence[nn.Linear], copy: bool) -> Callable[[Tensor], Tensor]:
    """The layers' outputs side by side. With `copy` that is one product, with a copy of their weights."""
    if not copy:
        return lambda x: torch.cat([layer(x) for layer in layers], -1)
    weight = torch.cat([layer.weight for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    if weight.numel() >= MIN_WEIGHTS and onednn_applies(weight):
        return partial(onednn_linear, packed(weight), bias)
    return partial(nn.functional.linear, weight=weight, bias=bias)


class _FixedLinear(torch.autograd.Function):
    """A linear layer that is differentiable, to any order, in its input alone."""

    @staticmethod
    def forward(ctx: Any, weights: tuple[Tensor, Tensor], bias: Tensor | None, x: Tensor) -> Tensor:
        ctx.weights = weights  # the weight, and its transpose
        return onednn_linear(weights[0], bias, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, _FixedLinear.apply(ctx.weights[::-1], None, gradient)


@contextmanager
def fast_linear(
    *modules: nn.Module, pack: bool = False, grad: bool = False, without: Collection[nn.Module] = ()
) -> Iterator[None]:
    """Run the large linear layers inside `modules`, but for those in `without`, through oneDNN.

    Gradients are off, unless `grad` asks for those with respect to the inputs.

    `pack` copies the weights into the kernel's own layout, memory allowing, which pays off over
    many small steps. The copies end with the context, so they cannot go stale.
    """
    layers = {
        layer: layer.weight.t() if isinstance(layer, Conv1D) else layer.weight
        for module in modules
        for layer in module.modules()
        if isinstance(layer, nn.Linear | Conv1D)
        # Subclasses and instances with their own forward (quantised, offloaded) keep it.
        and type(layer) in (nn.Linear, Conv1D)
        and "forward" not in vars(layer)
        and layer not in without
        and layer.weight.numel() >= MIN_WEIGHTS
        and onednn_applies(layer.weight)
    }
    copies = (1 + grad) * sum(weight.nbytes for weight in layers.values())
    pack = pack and 2 * copies < free_bytes(torch.device("cpu"))

    def prepared(weight: Tensor) -> Tensor:
        return packed(weight.detach()) if pack else weight.detach()

    try:
        for layer, weight in layers.items():
            if grad:
                forward = partial(_FixedLinear.apply, (prepared(weight), prepared(weight.t())))
            else:
                forward = partial(onednn_linear, prepared(weight))
            vars(layer)["forward"] = partial(forward, layer.bias)
        with torch.set_grad_enabled(grad):
            yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
