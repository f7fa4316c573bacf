"""A layout is the order in which a network calls its blocks."""

import re
from collections.abc import Sequence
from typing import Any

from mechinterp.errors import UserError, unknown

Layout = tuple[int, ...]
MAX_CALLS = 512


def segment(before: int, length: int, times: int, after: int) -> Layout:
    """`before` unshared blocks, `length` blocks run `times` times, then `after` unshared blocks."""
    end = before + length
    return (*range(before), *(tuple(range(before, end)) * times), *range(end, end + after))


PRESETS: dict[str, Layout] = {
    "baseline": tuple(range(18)),
    "cycle-9x2": segment(0, 9, 2, 0),
    "sequence-9x2": tuple(call // 2 for call in range(18)),
    "cycle-6x3": segment(0, 6, 3, 0),
    "prefix": segment(0, 6, 2, 6),
    "middle": segment(3, 6, 2, 3),
    "suffix": segment(6, 6, 2, 0),
}


def layout_of(given: str | Sequence[int]) -> Layout:
    """From a preset's name, a list of block numbers, or such a list written as "0,1,1,2"."""
    blocks: Any = given
    if isinstance(given, str):
        name = re.sub(r"[\s_]+", "-", given.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x"))
        if name in PRESETS:
            return PRESETS[name]
        if not re.fullmatch(r"[\[\]0-9,\s-]*", given):
            raise UserError(f"{unknown('layout', given, PRESETS)} A list like 0,1,1,2 also works.")
        blocks = [int(number) for number in re.findall(r"-?[0-9]+", given)]
    if not isinstance(blocks, Sequence) or not all(type(block) is int and block >= 0 for block in blocks):
        raise UserError(f"A layout lists block numbers from 0 up, not {given!r}.")
    if not 0 < len(blocks) <= MAX_CALLS:
        raise UserError(f"A layout makes 1 to {MAX_CALLS} block calls, not {len(blocks)}.")
    if max(blocks) >= len(set(blocks)):
        skipped = min(set(range(len(blocks))) - set(blocks))
        raise UserError(f"The layout calls block {max(blocks)} but never block {skipped}. Leave no gaps.")
    return tuple(blocks)


def name_of(layout: Layout) -> str:
    return next((name for name, preset in PRESETS.items() if preset == layout), ",".join(map(str, layout)))
