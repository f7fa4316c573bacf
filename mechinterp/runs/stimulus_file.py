"""Items from a user's own stimulus file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from mechinterp.errors import UserError
from mechinterp.judge.counts import units_among
from mechinterp.judge.normalise import words_of
from mechinterp.stimuli import CUSTOM, Item, items_of
from mechinterp.stimuli.core import SENTENCE_COUNTS, WORD_COUNTS, sentence_items, word_items
from mechinterp.stimuli.item import Carrier
from mechinterp.store.listing import composed
from mechinterp.store.tables import Row, read_rows

SLOT = "{}"
_OPTIONAL = {"fillers", "counts"}
MAX_K, MAX_TEXT_CHARACTERS, MAX_WORD_CHARACTERS = 1024, 2000, 40
_LIST_SEPARATOR = re.compile(r"[\s,;]+")


def _word(row: Row, written: str) -> str:
    words = words_of(written)
    if len(words) != 1 or len(words[0]) > MAX_WORD_CHARACTERS:
        raise row.fault(f"{written!r} must be one word of at most {MAX_WORD_CHARACTERS} letters.")
    return words[0]


def _counts(row: Row, default: tuple[int, ...]) -> list[int]:
    listed = [count for count in _LIST_SEPARATOR.split(row["counts"]) if count]
    if not all(count.isdecimal() and len(count) < 9 and 1 <= int(count) <= MAX_K for count in listed):
        raise row.fault(f"counts must be whole numbers from 1 to {MAX_K}, not {row['counts']!r}.")
    return sorted({int(count) for count in listed} or default)


def _carrier_items(row: Row, template: str) -> Iterator[Item]:
    fillers = [word for word in _LIST_SEPARATOR.split(row["fillers"]) if word]
    written = {_word(row, word): word for word in (row["target"], *fillers)}
    if len(written) != 1 + len(fillers) or len(fillers) == 1:
        raise row.fault("fillers must be two or more distinct words, other than the target.")
    target, *pool = written
    around = words_of(row["text"].replace(SLOT, " "))
    for item in word_items(Carrier(template, "", target, "", tuple(pool)), _counts(row, WORD_COUNTS)):
        if stray := units_among(around, item):
            raise row.fault(
                f"{stray[0]!r} is also in the text around the slot, so it would be counted there."
            )
        yield replace(item, text=row["text"].replace(SLOT, " ".join(written[u] for u in item.units)))


def _sentence_items(row: Row, template: str) -> Iterator[Item]:
    counts = _counts(row, SENTENCE_COUNTS)
    items = list(sentence_items(template, row["text"], _word(row, row["target"]), counts))
    if row["fillers"] or len(units_among(words_of(row["text"]), items[0])) != 1:
        raise row.fault(
            f"mark the slot with {SLOT}. A sentence to repeat holds its target once and has no fillers."
        )
    yield from items


def read_stimulus_file(path: Path) -> list[Item]:
    """A row is a carrier if its text has a slot, and otherwise a sentence to repeat."""
    items: list[Item] = []
    taken = {item.template for item in items_of("core")}
    for row in read_rows(path, ["template", "text", "target"]):
        template = composed(row["template"]).lower()
        for column in row.keys() - _OPTIONAL:
            if meant := get_close_matches(column, _OPTIONAL - row.keys(), n=1, cutoff=0.75):
                raise UserError(f"{path} has a column {column!r}. Did you mean {meant[0]!r}?")
        if re.search(r"[\x00-\x08\x0e-\x1f\x7f]", row["text"]):
            raise row.fault("text holds a control character.")
        # It becomes part of file names.
        if not re.fullmatch(r"[^\W_][\w-]{0,23}", template):
            raise row.fault(f"template must be up to 24 letters, digits and hyphens, not {template!r}.")
        if template in taken:
            raise row.fault(f"the template name {template!r} is already in use.")
        if row["text"].count(SLOT) > 1 or len(row["text"]) > MAX_TEXT_CHARACTERS:
            raise row.fault(f"text may have one {SLOT} and {MAX_TEXT_CHARACTERS} characters at most.")
        taken.add(template)
        row["text"] = " ".join(row["text"].split())
        items += (_carrier_items if SLOT in row["text"] else _sentence_items)(row, template)
    if not items:
        raise UserError(f"{path} has a header and no rows.")
    return [replace(item, set=CUSTOM) for item in items]
