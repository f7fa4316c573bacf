"""Float32 linear layers through oneDNN on x86 processors.

PyTorch sends float32 matrix products to MKL, which leaves half of an AMD core idle and repacks the
weights on every decode step. oneDNN ships in the same wheel and does the same arithmetic.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.pytorch_utils import Conv1D

from mechinterp.accel.agreement import agrees, noise
from mechinterp.accel.overrides import replacing_forwards
from mechinterp.device import free_bytes
from mechinterp.switch import fast_paths_are_on

# Below this many weights, oneDNN's call overhead outweighs its faster kernel.
MIN_WEIGHTS = 100_000
_TYPICAL_ROWS = 16
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def onednn_applies(weight: Tensor) -> bool:
    return (
        fast_paths_are_on()
        and weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and agrees(onednn_linear, "oneDNN", _onednn_trial, _plain_trial, 1e-4)
    )


def onednn_wins_on_many_rows(x: Tensor) -> bool:
    """Without AVX-512, MKL is as fast on large products."""
    return _HAS_AVX512 and onednn_applies(x)


def _onednn_trial() -> Tensor:
    weight, x = noise(2, 32, 32)
    return torch.stack([onednn_linear(each, x[0], x) for each in (weight, packed(weight))])


def _plain_trial() -> Tensor:
    weight, x = noise(2, 32, 32)
    return ((x[:, None] * weight).sum(2) + x[0]).expand(2, -1, -1)  # no matrix product for autocast to round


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


class _TrainedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        ctx.save_for_backward(weight, x)
        return onednn_linear(weight, bias, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        (weight, x), rows = ctx.saved_tensors, gradient.flatten(0, -2)
        of_weight = onednn_linear(x.flatten(0, -2).contiguous().T, None, rows.T.contiguous())
        return (
            of_weight,
            rows.sum(0) if ctx.needs_input_grad[1] else None,
            onednn_linear(weight.T, None, gradient),
        )


def _applied(function: Any, *arguments: Any) -> Tensor:
    """Defined here, so that `overrides` knows the stand-in for one of ours."""
    return function.apply(*arguments)


def _large_layers(modules: Iterable[nn.Module]) -> dict[Any, Float[Tensor, "outputs inputs"]]:
    return {
        layer: layer.weight.t() if isinstance(layer, Conv1D) else layer.weight
        for module in modules
        for layer in module.modules()
        if isinstance(layer, nn.Linear | Conv1D)
        # Subclasses and instances with their own forward (quantised, offloaded) keep it.
        and type(layer) in (nn.Linear, Conv1D)
        and "forward" not in vars(layer)
        and not layer._forward_pre_hooks  # which may rewrite the weight, as pruning does
        and layer.weight.numel() >= MIN_WEIGHTS
        and onednn_applies(layer.weight)
    }


@contextmanager
def fast_linear(
    *modules: nn.Module, pack: bool = False, grad: bool = False, without: Collection[nn.Module] = ()
) -> Iterator[None]:
    """Run the large linear layers inside `modules`, but for those in `without`, through oneDNN.

    Gradients are off, unless `grad` asks for those with respect to the inputs.

    `pack` copies the weights into the kernel's own layout, memory allowing, which pays off over
    many small steps. The copies end with the context, so they cannot go stale.
    """
    layers = {layer: weight for layer, weight in _large_layers(modules).items() if layer not in without}
    copies = (1 + grad) * sum(weight.nbytes for weight in layers.values())
    pack = pack and 2 * copies < free_bytes(torch.device("cpu"))

    def prepared(weight: Tensor) -> Tensor:
        return packed(weight.detach()) if pack else weight.detach()

    def forward_of(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        if grad:
            return partial(_applied, _FixedLinear, (prepared(weight), prepared(weight.t())), bias)
        return partial(onednn_linear, prepared(weight), bias)

    forwards = {layer: forward_of(weight, layer.bias) for layer, weight in layers.items()}
    with replacing_forwards(forwards), torch.set_grad_enabled(grad):
        yield


def trained_linear(module: nn.Module) -> AbstractContextManager[None]:
    """The same with gradients for the weights too. Not for use under autocast."""
    layers = _large_layers([module] if _HAS_AVX512 else [])
    return replacing_forwards(
        {layer: partial(_applied, _TrainedLinear, layers[layer], layer.bias) for layer in layers}
    )
