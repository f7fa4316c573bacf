"""The sentences that the mechanism is searched on and confirmed on, with their takes and word times."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from mechinterp.analysis.attention import unit_columns
from mechinterp.circuit.exit_decision import FEWEST_COPIES, ExitDecision, exit_decision
from mechinterp.errors import UserError
from mechinterp.runs.conditions import Request
from mechinterp.runs.paired import PairedTakes
from mechinterp.stimuli import CONTROL, REPEATED, Item, items_of
from mechinterp.take import Take

_COUNTS = (12, 8, 6)  # the first that the model nearly gets right is used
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

    def say(self, item: Item) -> Spoken:
        if item not in self._spoken:
            paired, request = self.paired, Request(item, self.paired.work.study.seeds[0])
            (take,) = paired.free([request[:2]])
            if request == paired.work.requests.get(request.id):
                row, copies = self._takes.loc[request.id], self._copies[self._copies.take_id == request.id]
            else:
                row = paired.scored([(item, take)]).iloc[0]
                copies = paired.work.copies_in({request.id: (item, paired.words(take, row.output))})
            ends = (copies.last_frame + 1).clip(upper=len(take.frames)).tolist()
            timed = ends if (np.diff([0, *ends]) > 0).all() else []
            self._spoken[item] = Spoken(take, int(row["count"]), not (row.degenerate or row.hit_cap), timed)
        return self._spoken[item]


class Sentence:
    """One template at the count nearest to `k` that has others on both sides."""

    def __init__(self, speaker: Speaker, items: Sequence[Item], k: int) -> None:
        self._say, self.model = speaker.say, speaker.paired.model
        self._temperature = speaker.paired.work.plan.sampling["temperature"]
        self._runs = sorted((x for x in items if x.family == REPEATED), key=lambda x: x.k)
        self.item = min(_inner(self._runs), key=lambda x: abs(x.k - k))
        place = self._runs.index(self.item)
        self.fewer, self.more = self._runs[place - 1], self._runs[place + 1]
        self._controls = sorted((x for x in items if x.family == CONTROL), key=lambda x: abs(x.k - k))
        self.first_moved = self.item.k // 3  # copies before it keep the model's footing
        self.most_asked = 3 if self.item.k >= 8 else 2

    @property
    def spoken(self) -> Spoken:
        return self._say(self.item)

    @property
    def is_said(self) -> bool:
        return self.spoken.count >= 2

    @property
    def control(self) -> Take | None:
        """A take of words that do not repeat, if the model read most of them."""
        return next((x.take for c in self._controls[:1] if 2 * (x := self._say(c)).count >= c.k), None)

    @cached_property
    def period(self) -> float:
        """Frames in a copy."""
        if len(ends := self.spoken.ends) >= FEWEST_COPIES:
            gaps = np.diff(ends)
            return float(gaps[gaps < 2 * np.median(gaps)].mean())  # a longer one hides a copy that was missed
        fewer, more = self._say(self.fewer), self._say(self.more)
        return (len(more.take.frames) - len(fewer.take.frames)) / max(more.count - fewer.count, 1)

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
        forced, shorter = self.item.k + _FORCED_BEYOND, self._runs[: self._runs.index(self.item) + 1]
        exact = next(
            (x for item in shorter[::-1] if (x := self._say(item)).is_whole and len(x.ends) == item.k), None
        )
        longer = self._say(next((x for x in self._runs if x.k >= forced), self._runs[-1]))
        try:
            return exact and exit_decision(
                self.model, self.item.text, longer.take, longer.ends, exact.take, exact.ends, forced,
                self._temperature,
            )  # fmt: skip
        except UserError:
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
    half = len(templates) // 2
    for k in _COUNTS:
        searched = [Sentence(speaker, items, k) for items in templates[:half]]
        if 2 * sum(abs(x.spoken.count - x.item.k) <= 1 for x in searched) >= len(searched):
            break
    return searched, [Sentence(speaker, items, k) for items in templates[half:]]
