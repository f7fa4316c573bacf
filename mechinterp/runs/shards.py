"""Splitting one run among processes that share nothing but its folder."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

from mechinterp.errors import UserError
from mechinterp.stimuli import Item


class Shard(NamedTuple):
    number: int  # from 0
    of: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """ "I/N", where I may run from 0 or from 1, as a job array's ids do."""
        match = re.fullmatch(r"\s*([0-9]+)\s*/\s*([1-9][0-9]{0,4})\s*", text)
        if not match or int(match[1]) > int(match[2]):
            raise UserError(f"A shard is written I/N, with I from 0 to N-1 or from 1 to N, not {text!r}.")
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def own(self, items: Iterable[Item]) -> list[Item]:
        """An even share by length. A repeated item stays with its control, since q pairs them."""
        items, sizes = list(items), Counter[tuple[str, int]]()
        for item in items:
            sizes[item.template, item.k] += len(item.text)
        loads, owner = [0] * self.of, {}
        for group, size in sorted(sizes.items(), key=lambda pair: (-pair[1], pair[0])):
            owner[group] = loads.index(min(loads))
            loads[owner[group]] += size
        return [item for item in items if owner[item.template, item.k] == self.number]
