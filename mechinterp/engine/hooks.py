"""Taps and edits on block outputs. The engine tells them where they are; they never guess."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechinterp.backbones.protocol import Backbone
from mechinterp.errors import UserError


class Sites(NamedTuple):
    """For each state handed to an edit: its take's place in the call, and the frame it predicts."""

    takes: Int[Tensor, " site"]
    frames: Int[Tensor, " site"]


@dataclass(frozen=True)
class Edit:
    """Replace block `layer`'s output with `change(states, sites)` where it predicts `frames`."""

    layer: int
    frames: range
    change: Callable[[Float[Tensor, "site width"], Sites], Float[Tensor, "site width"]]


Tap = Callable[[Float[Tensor, "item position width"]], None]


class SilentHookError(RuntimeError):
    """A hook did not fire. Left alone, that would look exactly like a null result."""


class StopPassError(Exception):
    """Ends a forward pass after the last block that anything wants."""


def checked_layers(model: Backbone, layers: Sequence[int]) -> list[int]:
    """The layers as given, with negative ones counted from the last block."""
    depth = len(model.blocks)
    for layer in layers:
        if not -depth <= layer < depth:
            raise UserError(f"Layer {layer} is out of range: {model.name} has 0 to {depth - 1}.")
    return [int(layer) % depth for layer in layers]


class Hooks:
    """The edits and taps of one engine call. A tap sees its block's output after any edit."""

    def __init__(
        self, model: Backbone, edits: Sequence[Edit] = (), taps: dict[int, Tap] | None = None
    ) -> None:
        self._model, self._taps = model, taps or {}
        self._edits: dict[int, list[Edit]] = {}
        for layer, edit in zip(checked_layers(model, [e.layer for e in edits]), edits, strict=True):
            if not edit.frames or edit.frames.start < 0 or edit.frames.step != 1:
                raise UserError(f"An edit needs a run of frames from 0 up, not {edit.frames}.")
            self._edits.setdefault(layer, []).append(edit)
        self.layers = self._edits.keys() | self._taps.keys()

    @contextmanager
    def during_pass(
        self,
        takes: Int[Tensor, " item"],
        frames: Int[Tensor, "item position"],
        stop_after: int | None = None,
    ) -> Iterator[None]:
        """Hook one forward pass. `frames` is -1 at positions that predict no frame."""
        fired: set[int] = set()

        def hook(layer: int, _module: Any, _inputs: Any, output: Any) -> Any:
            fired.add(layer)
            hidden = output[0] if isinstance(output, tuple | list) else output
            for edit in self._edits.get(layer, ()):
                hidden = _apply(edit, hidden, takes, frames)
            if layer in self._taps:
                self._taps[layer](hidden)
            if layer == stop_after:
                raise StopPassError
            return (hidden, *output[1:]) if isinstance(output, tuple | list) else hidden

        layers = self.layers if stop_after is None else self.layers | {stop_after}
        with ExitStack() as handles:
            for layer in layers:
                block = self._model.blocks[layer]
                handles.enter_context(block.register_forward_hook(partial(hook, layer)))
            try:
                yield
            except StopPassError:
                layers = {layer for layer in layers if stop_after is None or layer <= stop_after}
        if silent := sorted(layers - fired):
            raise SilentHookError(f"{self._model.name} never ran the hooks on blocks {silent}.")


def _apply(
    edit: Edit,
    hidden: Float[Tensor, "item position width"],
    takes: Int[Tensor, " item"],
    frames: Int[Tensor, "item position"],
) -> Float[Tensor, "item position width"]:
    where = torch.where((frames >= edit.frames.start) & (frames < edit.frames.stop))
    if not len(where[0]):
        return hidden
    states = hidden[where]
    changed = edit.change(states, Sites(takes[where[0]], frames[where]))
    if getattr(changed, "shape", None) != states.shape:
        raise UserError(
            f"The edit on layer {edit.layer} must return a tensor of the shape that it was given, "
            f"{tuple(states.shape)}."
        )
    return hidden.index_put(where, changed.to(hidden))
