"""The usual edits: patching from a donor, steering, knocking heads out, and shifting the text in time."""

from collections.abc import Iterable
from functools import partial
from numbers import Real

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from mechinterp.arrays import as_array
from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.hooks import Deferred, Edit
from mechinterp.engine.inside_attention import require_reachable
from mechinterp.engine.points import HEADS, ROTATED_KEYS, WEIGHINGS, Point, checked_layers
from mechinterp.engine.rotary import Rotation, rotations_of
from mechinterp.engine.sites import NO_END, Sites, Where, characters, where_of
from mechinterp.errors import UserError


def _require_width(name: str, given: Tensor, states: Tensor) -> None:
    if given.shape[-1] != states.shape[-1]:
        raise UserError(f"The {name} has width {given.shape[-1]}, and the model's states {states.shape[-1]}.")


def orthonormal(directions: ArrayLike) -> Float[Tensor, "rank width"]:
    """A basis for the span of one direction [width], or of several [rank, width]."""
    axes = "width" if np.ndim(directions) == 1 else "rank width"
    rows = np.atleast_2d(as_array(directions, "directions", axes)).astype(float)
    if np.linalg.matrix_rank(rows) < len(rows):
        raise UserError("The directions must be non-zero and linearly independent.")
    return torch.from_numpy(np.linalg.qr(rows.T)[0].T.copy()).float()


def moved_toward(
    states: Float[Tensor, "site width"],
    donor: Float[Tensor, "site width"],
    basis: Float[Tensor, "rank width"] | None,
    dose: float = 1.0,
) -> Float[Tensor, "site width"]:
    """h + dose (v.g - v.h) v over the basis, or over every direction. Exactly h if g is h."""
    difference = donor.to(states.device).float() - states.float()
    if basis is not None:
        _require_width("direction", basis, states)
        basis = basis.to(states.device)
        difference = difference @ basis.T @ basis
    return states.float() + dose * difference


def _rows(given: ArrayLike, name: str, axes: str) -> Tensor:
    """With any heads side by side. A tensor keeps its gradient."""
    by_head = (given.ndim if hasattr(given, "ndim") else np.ndim(given)) == len(axes.split()) + 1
    array = as_array(given, name, axes.replace("width", "head width") if by_head else axes)
    tensor = given if isinstance(given, Tensor) and given.requires_grad else torch.tensor(array)
    return tensor.flatten(-2) if by_head else tensor


def patch(
    layer: int | str,
    frames: range | Where,
    donor: ArrayLike,
    directions: ArrayLike | None = None,
    dose: float = 1.0,
) -> Edit:
    """Give each state the donor's coordinates along `directions`, or its whole state if there are none.

    `donor` is [frame, *width], counted from frame 0. For an edit that reaches the prompt or the text it
    is [position, *width], as `mi.activations(..., prompt=True)` gives it.
    """
    if str(layer).endswith(WEIGHINGS):
        raise UserError("mi.patch cannot write scores or patterns. Use mi.Edit, or mi.patch_sweep.")
    source, where = _rows(donor, "donor", "frame width"), where_of(frames)
    if len(source) < where.frames.stop < NO_END:
        raise UserError(f"The donor has {len(source)} frames, and the window ends at {where.frames.stop}.")
    basis = None if directions is None else orthonormal(directions)

    def change(states: Tensor, sites: Sites) -> Tensor:
        _require_width("donor", source, own := states.flatten(1))
        rows = (sites.positions if where.prompt or where.characters else sites.frames).cpu()
        if rows.max() >= len(source):
            raise UserError(f"The donor has {len(source)} rows, and the edit reaches row {int(rows.max())}.")
        return moved_toward(own, source[rows], basis, dose).view(states.shape)

    return Edit(layer, frames, change)


def steer(layer: int | str, frames: range | Where, vector: ArrayLike) -> Edit:
    """Add a [width] or [head, width] vector to each state."""
    added = _rows(vector, "vector", "width").float()

    def change(states: Tensor, sites: Sites) -> Tensor:
        own = states if states.shape[-1] == len(added) else states.flatten(1)
        _require_width("vector", added, own)
        return (own.float() + added.to(states.device)).view(states.shape)

    return Edit(layer, frames, change)


def knock_out(layer: int, frames: range | Where, heads: int | Iterable[int]) -> Edit:
    """Zero the output of some attention heads of one block."""
    chosen = list(heads) if isinstance(heads, Iterable) else [heads]

    def change(states: Float[Tensor, "site head width"], sites: Sites) -> Tensor:
        if not chosen or not all(0 <= head < states.shape[1] for head in chosen):
            raise UserError(f"Heads must be from 0 to {states.shape[1] - 1}, not {chosen}.")
        return states.index_fill(1, torch.tensor(chosen, device=states.device), 0)

    return Edit(f"blocks.{layer}.{HEADS}", frames, change)


def shift_text(layers: int | Iterable[int], start: int, by: float | Float[Tensor, ""]) -> Deferred:
    """In these blocks, turn the text's keys from character `start` on as if they stood `by` positions later.

    A model that finds its place in the text by the time that has passed then reaches them that much later.
    """
    blocks, where = list(layers) if isinstance(layers, Iterable) else [layers], characters(start)
    is_number = isinstance(by, Real) or (isinstance(by, Tensor) and by.ndim == 0)
    if (
        not blocks
        or not is_number
        or not (shift := by if isinstance(by, Tensor) else torch.tensor(float(by))).isfinite()
    ):
        raise UserError(f"shift_text needs at least one block and a finite shift, not {blocks} and {by!r}.")

    def turned(rotation: Rotation, keys: Tensor, sites: Sites) -> Tensor:
        return rotation.turned(keys, shift)

    def edit_of(model: Backbone, layer: int) -> Edit:
        require_reachable(model, point := Point(layer, ROTATED_KEYS))
        if not (rotation := rotations_of(model)[layer]) or rotation.owner is None:
            raise UserError(
                f"shift_text turns keys as rotary positions do, and block {layer} of {model.name} has none. "
                "mechinterp explain moves such a model's clock in another way."
            )
        return Edit(str(point), where, partial(turned, rotation))

    return Deferred(where, lambda model: [edit_of(model, x) for x in set(checked_layers(model, blocks))])
