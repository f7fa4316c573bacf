"""Float32 linear layers through oneDNN on x86 processors.

PyTorch sends float32 matrix products to MKL, which leaves half of an AMD core idle and repacks the
weights on every decode step. oneDNN ships in the same wheel and does the same arithmetic.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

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
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@contextmanager
def fast_linear(*modules: nn.Module, pack: bool = False) -> Iterator[None]:
    """Run the large linear layers inside `modules` through oneDNN, without gradients.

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
        and layer.weight.numel() >= MIN_WEIGHTS
        and onednn_applies(layer.weight)
    }
    pack = pack and 2 * sum(w.nbytes for w in layers.values()) < free_bytes(torch.device("cpu"))
    try:
        with torch.no_grad():
            for layer, weight in layers.items():
                if pack:
                    weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
                vars(layer)["forward"] = partial(onednn_linear, weight, layer.bias)
            yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
