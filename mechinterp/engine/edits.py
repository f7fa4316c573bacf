"""The usual edits: patching from a donor, steering, and knocking heads out."""

from collections.abc import Iterable

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from mechinterp.arrays import as_array
from mechinterp.engine.hooks import Edit, Sites, checked_window
from mechinterp.engine.points import HEADS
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


def patch(
    layer: int | str, frames: range, donor: ArrayLike, directions: ArrayLike | None = None, dose: float = 1.0
) -> Edit:
    """Give each frame the donor's coordinates along `directions`, or its whole state if there are none.

    `donor` is [frame, width], counted from frame 0.
    """
    source = torch.tensor(as_array(donor, "donor", "frame width"))
    if len(source) < checked_window(frames).stop:
        raise UserError(f"The donor has {len(source)} frames, and the window ends at {frames.stop}.")
    basis = None if directions is None else orthonormal(directions)

    def change(states: Tensor, sites: Sites) -> Tensor:
        _require_width("donor", source, states)
        return moved_toward(states, source[sites.frames.cpu()], basis, dose)

    return Edit(layer, frames, change)


def steer(layer: int | str, frames: range, vector: ArrayLike) -> Edit:
    """Add a [width] vector to each frame's state."""
    added = torch.tensor(as_array(vector, "vector", "width")).float()

    def change(states: Tensor, sites: Sites) -> Tensor:
        _require_width("vector", added, states)
        return states.float() + added.to(states.device)

    return Edit(layer, frames, change)


def knock_out(layer: int, frames: range, heads: int | Iterable[int]) -> Edit:
    """Zero the output of some attention heads of one block."""
    chosen = list(heads) if isinstance(heads, Iterable) else [heads]

    def change(states: Float[Tensor, "site head width"], sites: Sites) -> Tensor:
        if not chosen or not all(0 <= head < states.shape[1] for head in chosen):
            raise UserError(f"Heads must be from 0 to {states.shape[1] - 1}, not {chosen}.")
        return states.index_fill(1, torch.tensor(chosen, device=states.device), 0)

    return Edit(f"blocks.{layer}.{HEADS}", frames, change)
