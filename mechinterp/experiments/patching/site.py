"""Where a patch is written: a hook place, its blocks, and frames or the text's positions."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from mechinterp.errors import UserError

PAPERS, AUTOMATIC = "paper", "auto"
BLOCK_OUTPUT = "hook_resid_post"
_WRITTEN = re.compile(r"(?:blocks\.(-?[0-9]+(?:\+-?[0-9]+)*)\.)?((?:\w+\.)?hook_\w+)(?:@(text|frames))?")
_IN_WORDS = {BLOCK_OUTPUT: "output", "attn.hook_k": "keys", "attn.hook_rot_k": "rotated keys"}


class Site(NamedTuple):
    place: str = BLOCK_OUTPUT
    layers: tuple[int, ...] = ()  # patched together
    positions: str = "frames"  # or "text"

    @classmethod
    def parsed(cls, written: str | None) -> Self:
        if written in (None, PAPERS):
            return cls()
        if not (match := _WRITTEN.fullmatch(str(written))):
            raise UserError(
                f"A patching site is written like blocks.3.attn.hook_k@text or hook_mlp_out@frames, or is "
                f"{PAPERS} or {AUTOMATIC}, not {written!r}."
            )
        blocks, place, positions = match.groups()
        return cls(place, tuple(map(int, blocks.split("+"))) if blocks else (), positions or "frames")

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        """From a summary."""
        return cls(record["place"], tuple(record["layers"]), record["positions"])

    @property
    def on_text(self) -> bool:
        return self.positions == "text"

    @property
    def is_papers(self) -> bool:
        """One block's output, on frames."""
        return (self.place, self.on_text) == (BLOCK_OUTPUT, False) and len(self.layers) <= 1

    @property
    def label(self) -> int | str:
        """Its blocks, in a table's `layer` column."""
        return self.layers[0] if len(self.layers) == 1 else "+".join(map(str, self.layers))

    def hook(self, layer: int) -> str:
        return f"blocks.{layer}.{self.place}"

    def in_words(self) -> str:
        blocks = f"block{'s' * (len(self.layers) > 1)} {self.label}"
        place = _IN_WORDS.get(self.place, self.place)
        return f"the {place} of {blocks}, on {'the text' if self.on_text else 'frames'}"

    def __str__(self) -> str:
        return f"{f'blocks.{self.label}.' * bool(self.layers)}{self.place}@{self.positions}"
