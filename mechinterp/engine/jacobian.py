"""The map from one window of frames to the next, linearised through every block.

x[l] is added to block l's input on window A, and y[l] is block l's input on window B, both in units
of that input's root mean square. Frames before A cannot depend on x, so their keys and values are
computed once, and only the two windows are differentiated, wherever in the take they lie.
A user's hook must see the whole take, so under one the whole take is differentiated.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache

from mechinterp.accel.linear import fast_linear
from mechinterp.backbones.protocol import Backbone
from mechinterp.engine import stock
from mechinterp.engine.batching import rows_that_fit
from mechinterp.engine.hooks import SilentHookError, StopPassError
from mechinterp.engine.spectrum import Spectrum, lanczos, power_iteration, solve
from mechinterp.engine.teacher import checked_lengths, sequence_of, whole_pass
from mechinterp.errors import UserError
from mechinterp.method import DEFAULT, Method, method_of
from mechinterp.switch import fast_paths_are_on
from mechinterp.take import Take

MAX_TOP = 32
# Positions in one pass. Up to here, more windows cost little more than one: the weights are read once.
_POSITIONS_AT_ONCE = {"cpu": 192, "cuda": 512}
_COPIES = 16


@contextmanager
def differentiable(model: Backbone) -> Iterator[None]:
    """Float32 weights and attention with a second derivative. Enter it once for many takes."""
    narrow = [(p, p.dtype) for p in model.stack.parameters() if p.dtype.itemsize < 4]
    try:
        for parameter, _ in narrow:
            parameter.data = parameter.data.float()
        with fast_linear(model.stack, pack=True, grad=True):
            yield
    finally:
        for parameter, dtype in narrow:
            parameter.data = parameter.data.to(dtype)


def _run_to_last_block(model: Backbone, at_input: Callable[[int, Tensor], Tensor], **inputs: Any) -> None:
    """Pass each block's input through `at_input`. The last block itself affects nothing here."""
    fired = []

    def hook(layer: int, _module: Any, arguments: tuple) -> tuple:
        fired.append(layer)
        hidden = at_input(layer, arguments[0])
        if layer == len(model.blocks) - 1:
            raise StopPassError
        return (hidden, *arguments[1:])

    with ExitStack() as handles, suppress(StopPassError):
        for layer, block in enumerate(model.blocks):
            handles.enter_context(block.register_forward_pre_hook(partial(hook, layer)))
        stock.final_states(model, inputs)
    if fired != list(range(len(model.blocks))):
        raise SilentHookError(f"{model.name} ran the hooks on blocks {fired}, not each in turn.")


class Linearisation:
    """Products with the Jacobians of some pairs of windows, from a graph that is built once.

    Block 0's input on B ignores x, and the last block's x reaches no y, so both are left out.
    """

    def __init__(self, x: list[Tensor], y: list[Tensor]) -> None:
        self._x, self._y = x[:-1], y[1:]
        # J'u is linear in u, so its own gradient is Jv, with no forward-mode derivative needed.
        self._u = [torch.zeros_like(y, requires_grad=True) for y in self._y]
        self._pulled_back = torch.autograd.grad(self._y, self._x, self._u, create_graph=True)

    def _product(self, outputs: Any, inputs: Any, cut: int, vectors: Tensor) -> Tensor:
        parts = vectors.view(len(vectors), -1, *self._x[0].shape[1:]).unbind(1)
        return torch.stack(torch.autograd.grad(outputs[cut:], inputs[cut:], parts, True), 1).flatten(1)

    def forward(self, cut: int, v: Float[Tensor, "anchor size"]) -> Float[Tensor, "anchor size"]:
        """Jv, for x from block `cut` up and y from block `cut` + 1 up, both flattened."""
        return self._product(self._pulled_back, self._u, cut, v)

    def backward(self, cut: int, u: Float[Tensor, "anchor size"]) -> Float[Tensor, "anchor size"]:
        return self._product(self._y, self._x, cut, u)

    def spectra(
        self, cut: int, tops: Sequence[int], method: Method = DEFAULT, tolerance: float = 1e-2
    ) -> list[Spectrum]:
        """For each anchor, its `tops` largest singular values."""
        if not (size := sum(x[0].numel() for x in self._x[cut:])):
            return [Spectrum(np.zeros(top), True, 0) for top in tops]
        start = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(self._x[0])
        solvers = [
            power_iteration(start) if method.power_iteration else lanczos(start, top, tolerance)
            for top in tops
        ]
        return solve(solvers, partial(self.forward, cut), partial(self.backward, cut))


class Jacobian:
    """One take's maps between windows. Use it inside `differentiable(model)`."""

    def __init__(self, model: Backbone, take: Take) -> None:
        if len(model.blocks) < 2:
            raise UserError(f"The map needs two blocks, and {model.name} has one.")
        (length,) = checked_lengths(model, [take])
        self._model, self._take, self._hooked, self._cache = model, take, model.is_hooked, DynamicCache()
        self._first = length - len(take.frames) - 1  # the position that predicts frame 0
        self._scales: list[Tensor] = []
        if self._hooked:
            return

        def measure(_layer: int, hidden: Tensor) -> Tensor:
            self._scales.append(self._scale(hidden))
            return hidden

        with torch.no_grad():
            self._embeds = sequence_of(model, take)[1].to(model.dtype)
            _run_to_last_block(
                model, measure, inputs_embeds=self._embeds[None], past_key_values=self._cache, use_cache=True
            )

    def _scale(self, hidden: Float[Tensor, "1 position width"]) -> Tensor:
        return hidden[0, self._first :].detach().square().mean().sqrt()

    def anchors_at_once(self, lag: int) -> int:
        if self._hooked or not fast_paths_are_on():
            return 1
        # Each anchor holds its own copies of the earlier keys and values, for every head.
        fitting = rows_that_fit(self._model, _COPIES * len(self._model.blocks) * self._embeds.nbytes)
        return max(1, min(fitting, _POSITIONS_AT_ONCE[self._model.device.type] // (2 * lag)))

    def linearise(self, anchors: Sequence[int], lag: int) -> Linearisation:
        """For each anchor, A is the frames [anchor, anchor + lag), and B the `lag` frames after it."""
        for anchor in anchors:
            if anchor < 0 or lag < 1 or anchor + 2 * lag > len(self._take.frames):
                raise UserError(
                    f"Two windows of {lag} frames from frame {anchor} do not fit take "
                    f"{self._take.id!r}, which has {len(self._take.frames)}."
                )
        inputs, start = self._whole_take(*anchors) if self._hooked else self._windows(anchors, lag)
        x, y = [], []

        def perturb(layer: int, hidden: Tensor) -> Tensor:
            scale = self._scale(hidden) if self._hooked else self._scales[layer]
            x.append(torch.zeros_like(hidden[:, :lag], requires_grad=True))
            y.append(hidden[:, start + lag : start + 2 * lag] / scale)
            return hidden + torch.nn.functional.pad(
                scale * x[-1], (0, 0, start, hidden.shape[1] - start - lag)
            )

        with sdpa_kernel(SDPBackend.MATH):
            _run_to_last_block(self._model, perturb, **inputs)
        return Linearisation(x, y)

    def _whole_take(self, anchor: int) -> tuple[dict[str, Any], int]:
        """A pass's arguments, and where A starts in it."""
        inputs, _ = whole_pass(self._model, self._take)
        if "inputs_embeds" in inputs:
            inputs["inputs_embeds"] = inputs["inputs_embeds"].to(self._model.dtype)
        return inputs, self._first + anchor

    def _windows(self, anchors: Sequence[int], lag: int) -> tuple[dict[str, Any], int]:
        """The same for a pass over the windows alone, after the cached keys and values."""
        longest, device = self._first + max(anchors), self._embeds.device
        # Padded on the left, so that the windows line up.
        offsets = torch.arange(-longest, 2 * lag, device=device)
        positions = self._first + offsets.new_tensor(anchors)[:, None] + offsets
        earlier, windows, prefix = positions[:, :longest].clamp(min=0), positions[:, longest:], DynamicCache()
        for layer, stored in enumerate(self._cache.layers if longest else ()):
            prefix.update(*(x[0][:, earlier].transpose(0, 1) for x in (stored.keys, stored.values)), layer)
        inputs = stock.arguments(self._model, self._embeds[windows], positions >= 0)
        return inputs | {"past_key_values": prefix, "use_cache": True}, 0


def map_singular_values(
    model: Backbone,
    take: Take,
    anchor: int,
    lag: int,
    top: int = 1,
    cut: int = 0,
    method: str | Method = "default",
) -> Float[np.ndarray, " top"]:
    """The largest singular values of the map from frames [anchor, anchor + lag) to the next `lag`.

    The first is q. `cut` leaves out the blocks below that one. Warns if they have not converged.
    """
    method = method_of(method)
    checked_lengths(model, [take])
    for name, value in {"anchor": anchor, "lag": lag, "top": top, "cut": cut}.items():
        if not isinstance(value, Integral):
            raise UserError(f"{name} must be a whole number, not {value!r}.")
    if not 1 <= top <= (1 if method.power_iteration else MAX_TOP):
        raise UserError(f"top must be from 1 to {MAX_TOP}, and 1 with the paper's method, not {top}.")
    if not 0 <= cut < len(model.blocks):
        raise UserError(f"cut must be a block from 0 to {len(model.blocks) - 1}, not {cut}.")
    with torch.inference_mode(False), differentiable(model):
        (spectrum,) = Jacobian(model, take).linearise([anchor], lag).spectra(cut, [top], method, 3e-3)
    if np.isnan(spectrum.values).any():
        warnings.warn(
            "The take's states or their derivatives are not finite, so the map is NaN.", stacklevel=2
        )
    elif not spectrum.converged:
        warnings.warn(f"Not converged in {spectrum.iterations} steps; these are lower bounds.", stacklevel=2)
    return spectrum.values
