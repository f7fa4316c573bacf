"""A run folder, read. Nothing here writes, locks or loads a model unless `model` is asked for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import flagged
from mechinterp.errors import UserError
from mechinterp.judge.counts import counted_stretch
from mechinterp.judge.labels import PAPER_MIN_RMS, SILENT_RMS
from mechinterp.judge.records import Hearing, Word
from mechinterp.judge.scoring import HeardTake, score_takes
from mechinterp.method import Method, method_of
from mechinterp.progress import note
from mechinterp.runs.conditions import Request, name_of
from mechinterp.runs.experiment import experiments
from mechinterp.runs.plan import Plan
from mechinterp.runs.results import Entry, Results
from mechinterp.runs.settings import Study
from mechinterp.stimuli import CONTROL, REPEATED, Item, set_called
from mechinterp.store.places import distinct_labels, label
from mechinterp.store.run_folder import FRAMES, RunFolder, as_json, digest
from mechinterp.store.states import States
from mechinterp.take import Piece, Take

if TYPE_CHECKING:
    from mechinterp.backbones.protocol import Model

Kept = TypeVar("Kept")
_COMMANDS = {"patching": "patch", "circuit": "explain", "circuit patching": "explain"}
_CAPTURED_FAMILIES = (REPEATED, CONTROL, "sentence_rep")


class MadeTake(NamedTuple):
    """A take as a run stores it."""

    frames: list  # none for a model that only synthesises
    hit_cap: bool = False
    redraws: int = 0
    not_finite: bool = False
    length: int | None = None  # in frames, if it has no tokens
    transcript: str = ""  # a text model's, with each word's frames standing in for its times
    words: list[Word] | None = None
    key: str | None = None  # a digest of what it is and was made from, which all further work records
    condition: str = ""  # as the settings wrote it
    unreached: bool = False
    repair: str = ""
    gave_up: str = ""
    pieces: Sequence[Sequence] = ()

    @property
    def frame_count(self) -> int:
        return len(self.frames) if self.length is None else self.length


class Run:
    """Read `takes`, `results` and `summary` from a finished one."""

    def __init__(self, path: str | Path, plan: Plan | None = None, model: "Model | None" = None) -> None:
        """Without a `plan`, it follows the folder's."""
        self.folder, self._plan, self._model = RunFolder(path), plan, model
        self.path, self._kept = self.folder.path, dict[Any, tuple[Any, Any]]()
        self.plan  # noqa: B018  (so that a folder that is no run is named at once)

    def _once(self, name: Any, sources: tuple, compute: Callable[[], Kept]) -> Kept:
        """Computed again only when one of its `sources` has changed."""
        held, value = self._kept.get(name, (None, None))
        self._kept[name] = sources, (value := value if held == sources else compute())
        return value

    @property
    def plan(self) -> Plan:
        return self._plan or self._once("plan", (self.folder.study_stamp(),), lambda: Plan.read(self.folder))

    @property
    def study(self) -> Study:
        return self.plan.settings

    @property
    def method(self) -> Method:
        return method_of(self.study.method)

    @property
    def speaks(self) -> bool:
        return self.plan.model.frame_rate is not None

    @property
    def has_frames(self) -> bool:
        return self.plan.model.blocks > 0

    @property
    def needs_states(self) -> bool:
        return any(experiment.needs_states for experiment in experiments(self.study.analyses).values())

    @property
    def maker(self) -> tuple:
        """Runs with the same maker hold takes of one checkpoint."""
        return self.plan.model.revision, self.plan.model.dtype, self.plan.sampling

    @property
    def model(self) -> "Model":
        if not self._model or self._model.revision != self.plan.model.revision:
            model = load_model(self.study.model_copy(update={"dtype": self.plan.model.dtype}))
            if model.revision != (was := self.plan.model.revision):
                raise UserError(
                    f"{self.path} was made with revision {was} of {model.name}, and this is {model.revision}."
                )
            self._model = model
        return self._model

    @property
    def judges(self) -> dict[str, str]:
        """Each one's label, the main judge first."""
        return distinct_labels([self.study.judge, *self.study.other_judges] if self.study.judge else [])

    def judge_called(self, name: str) -> str:
        for judge, its_label in self.judges.items():
            if str(name) in (judge, its_label) or str(Path(name).expanduser().resolve()) == judge:
                return judge
        raise UserError(f"{name} has not heard {self.path}. Run: mechinterp judge {self.path} --judge {name}")

    @property
    def items(self) -> dict[str, Item]:
        """As recorded, so that a run means the same whatever happens to the stimulus file."""
        plan = self.plan
        return self._once("items", (plan,), lambda: {name: plan.items[name].item for name in plan.selected})

    @property
    def own_items(self) -> list[Item]:
        """Those of main sets other than the core, such as a stimulus file's."""
        return [item for item in self.items.values() if item.set != "core" and set_called(item.set).main]

    def _requests_for(self, items: Iterable[Item]) -> dict[str, Request]:
        plan, items = self.plan, list(items)
        arms = [item for item in items if set_called(item.set).main and item.family in (REPEATED, CONTROL)]
        timed = [item for item in arms if plan.items[item.id].oracle_s]
        requests = (
            Request(item, seed, condition)
            for condition in ("", *plan.settings.conditions)
            for item in {"": items, "oracle-duration": timed}.get(condition, arms)
            for seed in plan.settings.seeds
        )
        return {request.id: request for request in requests}

    @property
    def requests(self) -> dict[str, Request]:
        """Every take that the settings ask for, by id. Conditions cover the main word arms alone."""
        return self._once("requests", (self.plan,), lambda: self._requests_for(self.items.values()))

    @property
    def to_capture(self) -> dict[str, Request]:
        seeds = [min(self.study.seeds)] if self.method.first_seed_states else self.study.seeds
        return {
            take_id: x
            for take_id, x in self.requests.items()
            if set_called(x.item.set).paired or set_called(x.item.set).fixed_length
            if x.item.family in _CAPTURED_FAMILIES and x.item.k >= 2 and x.seed in seeds and not x.condition
        }

    def made(self) -> dict[str, MadeTake]:
        """By id, but for takes whose condition has since been given again."""
        requests = self.requests

        def read() -> dict[str, MadeTake]:
            made = {t: MadeTake(**record) for t, record in self.folder.records(FRAMES).items()}
            stale = {
                t
                for t, x in requests.items()
                if t in made and (made[t].condition or name_of(x.condition)) != x.condition
            }
            return {t: take for t, take in made.items() if t not in stale}

        return self._once("made", (self.folder.record_files(FRAMES), requests), read)

    def heard(self, judge: str | None = None) -> dict[str, Hearing]:
        """What a judge heard in each take as it is now. A text model's takes carry their own transcript."""
        made = self.made()
        if not self.speaks:
            return self._once("written", (made,), lambda: {t: Hearing(x.transcript) for t, x in made.items()})
        if not (listener := self.plan.judges.get(judge or str(self.study.judge))):
            return {}

        def read() -> dict[str, Hearing]:
            heard = {t: Hearing(**record) for t, record in self.folder.records(listener.records).items()}
            return {t: hearing for t, hearing in heard.items() if t in made and hearing.take == made[t].key}

        return self._once(listener.records, (self.folder.record_files(listener.records), made), read)

    def generated_takes(self) -> dict[str, Take]:
        made = self.made()
        return {
            t: Take(
                t,
                request.item.text,
                np.array(made[t].frames),
                request.seed,
                made[t].hit_cap,
                repair=made[t].repair,
                gave_up=made[t].gave_up,
                pieces=list(map(Piece.read, made[t].pieces)),
            )
            for t, request in self.requests.items()
            if t in made
        }

    def holds_current_states(self, path: Path) -> bool:
        """Whether a file holds this model's states, of the takes as they are now."""
        model, made = self.plan.model, self.made()
        with States([path]) as states:
            pairs = ((states[t].frames.ravel(), np.ravel(made[t].frames)) for t in states if t in made)
            unlike = states.difference(
                path, revision=model.revision, dtype=model.dtype, **dict(self.plan.capture)
            )
            return not unlike and all(np.array_equal(*pair) for pair in pairs)

    def open_states(self) -> States:
        return States(list(filter(self.holds_current_states, self.folder.states_files())))

    def unfinished(self) -> dict[str, tuple[int, int]]:
        """For each stage with takes left to do: how many, and of how many."""
        wanted = self.requests.keys()
        unheard = {t for name in self.judges or [""] for t in wanted - self.heard(name).keys()}
        left = {"synthesised": (wanted - self.made().keys(), wanted), "judged": (unheard, wanted)}
        if self.needs_states:
            with self.open_states() as states:
                left["captured"] = self.to_capture.keys() - states.keys(), self.to_capture.keys()
        return {stage: (len(missing), len(needed)) for stage, (missing, needed) in left.items() if missing}

    def heard_take(self, request: Request, take: MadeTake, hearing: Hearing, judge: str = "") -> HeardTake:
        plan, by_first_rule = self.plan, hearing.clip is None  # whose counts a run keeps
        maker = self._once("maker", (plan,), lambda: f"c{digest([as_json(self.maker)])[:8]}")
        about = (
            request.id,
            request.seed,
            name_of(request.condition),
            str(plan.settings.name),
            plan.model.architecture,
        )
        return HeardTake(
            request.item, hearing, *about, judge, take.hit_cap, take.frame_count, take.redraws,
            take.unreached, maker, min_rms=PAPER_MIN_RMS if by_first_rule else SILENT_RMS,
            repair=take.repair, gave_up=take.gave_up,
        )  # fmt: skip

    def scored(
        self, judge: str | None = None, method: str | Method | None = None, finished_only: bool = False
    ) -> pd.DataFrame:
        """The table of takes under one judge. Every wanted take must be there, unless `finished_only`."""
        made, heard, requests = self.made(), self.heard(judge), self.requests
        for command, records in () if finished_only else (("synthesize", made), ("judge", heard)):
            if missing := len(requests.keys() - records.keys()):
                raise UserError(
                    f"{missing} of {len(requests)} takes are not ready. Run: mechinterp {command} {self.path}"
                )
        chosen, by = method_of(method or self.method), self.judges.get(judge or str(self.study.judge), "")

        def score() -> pd.DataFrame:
            takes = [self.heard_take(x, made[t], heard[t], by) for t, x in requests.items() if t in heard]
            return score_takes(takes, chosen) if takes else pd.DataFrame()

        return self._once(("scored", by, chosen), (self.plan, made, heard), score).copy()

    @property
    def takes(self) -> pd.DataFrame:
        return self.scored()

    @property
    def flagged(self) -> pd.DataFrame:
        """`takes`, with the columns that say which an estimate may use."""
        return self._once(
            "flagged", (self.plan, self.heard()), lambda: flagged(self.takes, self.plan.deaf_to)
        ).copy()

    @property
    def copies(self) -> pd.DataFrame:
        """Each unit counted in each take, numbered from 1, with its times and frames."""
        takes, timed = self.scored(finished_only=True), self.heard() if self.speaks else self.made()
        requests, usable = self.requests, takes.take_id[~takes.degenerate] if len(takes) else ()
        return self.copies_in({t: (requests[t].item, timed[t].words) for t in usable})

    def copies_in(self, takes: Mapping[str, tuple[Item, list[Word] | None]]) -> pd.DataFrame:
        rows = []
        for take_id, (item, heard) in takes.items():
            units, said = set(item.counted_words), heard or []
            words = [word for word in said[counted_stretch([x[0] for x in said], item)] if word[0] in units]
            rows += [(take_id, copy, *word) for copy, word in enumerate(words, 1)]
        table = pd.DataFrame(rows, columns=["take_id", "copy", "word", "start_s", "end_s"])
        start, end = (
            table[x].to_numpy(float) * (self.plan.model.frame_rate or 1) for x in ("start_s", "end_s")
        )
        table = table.assign(first_frame=start.astype(int), last_frame=np.ceil(end - 1e-6).astype(int) - 1)
        return table if self.speaks else table.assign(start_s=np.nan, end_s=np.nan)

    def _basis(self, entry: Entry) -> dict[str, str]:
        """Digests of what an experiment's results rest on. Finished work that is absent gives none."""
        plan, wanted = self.plan, self.requests
        judges = [plan.judges[name].revision for name in self.judges if name in plan.judges]
        own = [getattr(plan.settings, name, None) for name in entry.rests_on]
        settings = [
            plan.settings.name,
            self.maker,
            plan.settings.method,
            [label(x) if isinstance(x, str) else x for x in own],
        ]
        if entry.apart:
            texts = [item.text for item in self.own_items]
            return {"settings": digest([as_json([settings, judges[:1], texts])])}
        basis = {"settings": digest([as_json([settings, judges, plan.deaf_to, dict(plan.capture)]), *wanted])}
        if wanted.keys() <= (made := self.made()).keys():
            basis["takes"] = digest(made[t].key or "" for t in wanted)
        if wanted.keys() <= (heard := self.heard()).keys():
            basis["clips"] = digest(heard[t].clip or "" for t in wanted)
        return basis

    def stored_results(self) -> Results:
        return Results(self.folder, self._basis, digest([*self.requests, *self.judges]))

    def _checked_results(self) -> Results:
        if outdated := (stored := self.stored_results()).outdated():
            message = (
                f"The results in {self.path} ({', '.join(outdated)}) are of other settings or takes than it "
                f"has now. Run: mechinterp {_COMMANDS.get(' '.join(outdated), 'run')} {self.path}"
            )
            if not stored.current_summary():
                raise UserError(message)
            note(message)
        return stored

    @property
    def result(self) -> Result:
        return self._checked_results().current()

    @property
    def results(self) -> dict[str, pd.DataFrame]:
        return self.result.tables

    @property
    def summary(self) -> dict[str, Any]:
        return self._checked_results().current_summary()

    def _repr_html_(self) -> str:
        return self.stored_results().current()._repr_html_()

    def __repr__(self) -> str:
        return f"<run of {self.study.name} in {self.path}>"


def load_model(study: Study) -> "Model":
    from mechinterp.backbones.registry import load, resolve

    resolve(study.model)
    note(f"Loading {study.name}")
    return load(
        study.model, study.device, study.dtype, study.voice, study.voice_text, **study.options
    ).reader()
