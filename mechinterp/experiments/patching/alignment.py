"""Which of a donor's text tokens stands for each of a receiver's, when the texts differ in length."""

import numpy as np
from jaxtyping import Int

from mechinterp.analysis.attention import unit_columns
from mechinterp.errors import UserError
from mechinterp.stimuli import Item

Edges = Int[np.ndarray, " edge"]


def part_edges(item: Item, text_spans: Int[np.ndarray, "text 2"]) -> Edges:
    """Cut a text's tokens into its opening, each copy but the last, and its ending from the last copy on."""
    copies = unit_columns(item.text, item.units, text_spans)
    if len(copies) < len(item.units):
        raise UserError(
            f"Patching cannot find every copy of {item.id} among its text's tokens. Patch frames."
        )
    return np.array([0, *copies, len(text_spans)])


def _stretched(count: int, onto: int) -> Int[np.ndarray, " index"]:
    """First to first, last to last, and the rest in proportion."""
    return np.linspace(0, max(onto - 1, 0), count).round().astype(int)


def donor_tokens(receiver: Edges, donor: Edges) -> Int[np.ndarray, " text"]:
    """Opening to opening, ending to ending, and the run stretched by whole copies."""
    own_sizes, sizes = np.diff(receiver), np.diff(donor)
    parts = [0, *(1 + _stretched(len(own_sizes) - 2, len(sizes) - 2)), len(sizes) - 1]
    return np.concatenate(
        [donor[part] + _stretched(size, sizes[part]) for size, part in zip(own_sizes, parts, strict=True)]
    )
