"""The sentences that the mechanism is searched on and confirmed on, with their takes and word times."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations, groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from mechinterp.analysis.attention import unit_columns
from mechinterp.circuit.exit_decision import FEWEST_COPIES, ExitDecision, exit_decision
from mechinterp.errors import UserError
from mechinterp.progress import note
from mechinterp.runs.conditions import Request
from mechinterp.runs.paired import PairedTakes
from mechinterp.stimuli import CONTROL, REPEATED, Item, items_of
from mechinterp.take import Take

_COUNTS, _NEARLY = (12, 8, 6), 0.2
_MIN_K, _FORCED_BEYOND, _TEMPLATES_A_SIDE = 5, 8, 3


class Spoken(NamedTuple):
    take: Take
    count: int  # type: ignore[assignment]
    is_whole: bool  # it stopped by itself, and is speech
    ends: list[int]  # the frame after each copy; none if the judge could not time them


class Speaker:
    """Judged takes: the run's own where it has them."""

    def __init__(self, paired: PairedTakes) -> None:
        self.paired, work = paired, paired.work
        self._takes, self._copies = work.takes.set_index("take_id"), work.copies
        self._spoken: dict[Item, Spoken] = {}

    def say_all(self, items: Iterable[Item]) -> None:
        """In one batch."""
        paired, work = self.paired, self.paired.work
        wanted = [Request(x, work.study.seeds[0]) for x in dict.fromkeys(items) if x not in self._spoken]
        takes = dict(zip(wanted, paired.free(x[:2] for x in wanted), strict=True))
        rows, copies = self._takes, self._copies
        if new := [x for x in wanted if x != work.requests.get(x.id)]:
            rows = paired.scored([(x.item, takes[x]) for x in new]).set_axis([x.id for x in new])
            timed = work.copies_in({x.id: (x.item, paired.words(takes[x], rows.output[x.id])) for x in new})
            rows, copies = pd.concat([rows, self._takes]), pd.concat([timed, copies])
        for request, take in takes.items():
            row, last = rows.loc[request.id], copies.last_frame[copies.take_id == request.id]
            ends = (last + 1).clip(upper=len(take.frames)).tolist()
            rising, is_whole = (np.diff([0, *ends]) > 0).all(), not (row.degenerate or row.hit_cap)
            self._spoken[request.item] = Spoken(take, int(row["count"]), is_whole, ends if rising else [])

    def say(self, item: Item) -> Spoken:
        if item not in self._spoken:
            self.say_all([item])
        return self._spoken[item]


class Sentence:
    """One template at the count nearest to `k` that has others on both sides."""

    def __init__(self, speaker: Speaker, items: Sequence[Item], k: int) -> None:
        self._say, self._say_all, self.model = speaker.say, speaker.say_all, speaker.paired.model
        self.temperature = speaker.paired.work.plan.sampling["temperature"]
        runs = sorted((x for x in items if x.family == REPEATED), key=lambda x: x.k)
        self.item = min(_inner(runs), key=lambda x: abs(x.k - k))
        place = runs.index(self.item)
        self.fewer, self.more, self._up_to_k = runs[place - 1], runs[place + 1], runs[: place + 1]
        self.longer = next((x for x in runs if x.k >= self.item.k + _FORCED_BEYOND), runs[-1])
        self.controls = sorted((x for x in items if x.family == CONTROL), key=lambda x: abs(x.k - k))[:1]
        self.first_moved = self.item.k // 3  # copies before it keep the model's footing
        self.most_asked = 3 if self.item.k >= 8 else 2

    @property
    def spoken(self) -> Spoken:
        return self._say(self.item)

    @property
    def is_said(self) -> bool:
        return self.spoken.count >= 2

    @property
    def is_nearly_right(self) -> bool:
        return self.spoken.is_whole and abs(self.spoken.count - self.item.k) <= _NEARLY * self.item.k

    @property
    def control(self) -> Take | None:
        """A take of words that do not repeat, if the model read most of them."""
        return next((x.take for c in self.controls if 2 * (x := self._say(c)).count >= c.k), None)

    @cached_property
    def period(self) -> float:
        """Frames in a copy."""
        if len(ends := self.spoken.ends) >= FEWEST_COPIES:
            gaps = np.diff(ends)
            return float(gaps[gaps < 2 * np.median(gaps)].mean())  # a longer one hides a copy that was missed
        self._say_all(self._up_to_k)
        pairs = combinations((x for x in map(self._say, self._up_to_k) if x.is_whole), 2)
        slopes = [
            (len(b.take.frames) - len(a.take.frames)) / (b.count - a.count)
            for a, b in pairs
            if b.count > a.count
        ]
        return max(float(np.median(slopes)), 0) if slopes else 0

    @cached_property
    def first_moved_character(self) -> int:
        spans = np.array(self.model.prompt_as_loaded(self.item.text).text_spans)
        columns = unit_columns(self.item.text, self.item.units, spans)
        return int(spans[columns[self.first_moved], 0]) if len(columns) > self.first_moved else 0

    @property
    def first_moved_frame(self) -> int:
        ends = self.spoken.ends
        return (
            ends[self.first_moved - 1] if len(ends) >= self.first_moved else len(self.spoken.take.frames) // 3
        )

    @cached_property
    def decision(self) -> ExitDecision | None:
        """None without word times, or without a take that leaves its run rightly."""
        forced, shorter = self.item.k + _FORCED_BEYOND, self._up_to_k
        exact = next(
            (x for item in shorter[::-1] if (x := self._say(item)).is_whole and len(x.ends) == item.k), None
        )
        longer = self._say(self.longer)
        if not exact or len(longer.ends) < FEWEST_COPIES:
            return None
        try:
            return exit_decision(
                self.model, self.item.text, longer.take, longer.ends, exact.take, exact.ends, forced,
                self.temperature,
            )  # fmt: skip
        except UserError as error:
            note(f"{self.item.id} has no exit decision. {error}")
            return None


def _inner(runs: Sequence[Item]) -> list[Item]:
    return [item for item in runs[1:-1] if item.k >= _MIN_K]


def _templates(items: Sequence[Item]) -> list[list[Item]]:
    def name(item: Item) -> tuple[str, str]:
        return item.set, item.template

    groups = (list(group) for _, group in groupby(sorted(items, key=name), name))
    return [x for x in groups if _inner(sorted((i for i in x if i.family == REPEATED), key=lambda i: i.k))]


def searched_and_held_out(paired: PairedTakes) -> tuple[list[Sentence], list[Sentence]]:
    """The run's own templates if two have counts enough, since they may be in the model's only language."""
    own, speaker = _templates(paired.work.own_items), Speaker(paired)
    templates = (own if len(own) >= 2 else _templates(items_of("core")))[: 2 * _TEMPLATES_A_SIDE]
    sentences, half = dict[int, Sentence](), len(templates) // 2
    for k in _COUNTS:  # a count that is already lost cannot be seen to move
        lost = [i for i in range(len(templates)) if i not in sentences or not sentences[i].is_nearly_right]
        sentences |= {i: Sentence(speaker, templates[i], k) for i in lost}
        speaker.say_all(x.item for x in sentences.values())
    searched, held_out = [*sentences.values()][:half], [*sentences.values()][half:]
    speaker.say_all(item for x in searched if x.is_said for item in (x.longer, *x.controls))
    return searched, held_out
