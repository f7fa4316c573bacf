"""One run: its folder, what it is to hold, and the model and judges, loaded when first needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
import pandas as pd

from mechinterp import judge as judging
from mechinterp.analysis.result import Result
from mechinterp.errors import UserError, out_of_memory
from mechinterp.judge.scoring import score_takes
from mechinterp.stimuli import CONTROL, REPEATED, Item
from mechinterp.store.run_folder import Records, RunFolder, digest
from mechinterp.store.states import States
from mechinterp.study.conditions import ORACLE
from mechinterp.study.progress import note
from mechinterp.study.resuming import FRAMES, continued, require_same
from mechinterp.study.settings import STATE_ANALYSES, Study
from mechinterp.study.shards import Shard
from mechinterp.take import Take

if TYPE_CHECKING:
    from mechinterp.judge.hearing import Judge

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")
_CAPTURED_SETS = ("core", "extension", "custom")
_CAPTURED_FAMILIES = (REPEATED, CONTROL, "sentence_rep")


class Wanted(NamedTuple):
    item: Item
    seed: int
    condition: str


def length_of(record: dict[str, Any]) -> int:
    """In frames. A model that only synthesises records that, and no tokens."""
    return record.get("length", len(record["frames"]))


class Run:
    """Read `takes`, `results` and `summary` from a finished one."""

    def __init__(
        self, path: str | Path, plan: dict[str, Any] | None = None, shard: Shard | None = None
    ) -> None:
        self.folder = RunFolder(path)
        self.path = self.folder.path
        self.plan = plan or self.folder.read_study()
        self.shard = shard
        self._follows_folder = plan is None
        self._judges: dict[str, Judge] = {}

    @contextmanager
    def working(self) -> Iterator[None]:
        """Keep other commands out of the folder meanwhile. Shards share it, and take no lock."""
        with nullcontext() if self.shard else self.folder.locked(note):
            self.require_unchanged()
            stored = self.folder.read_study()
            if stored["settings"] != self.plan["settings"]:  # another command came between
                if self._follows_folder:
                    self.plan = stored
                    vars(self).pop("items", None)
                else:
                    self.plan = continued(self.folder, self.plan)
                    self.folder.write_study(self.plan)
            try:
                yield
            except RuntimeError as error:
                if type(error).__name__ == "OutOfMemoryError":  # by name, so that torch need not be loaded
                    raise out_of_memory(str(self.study.name)) from error
                raise

    def require_unchanged(self) -> None:
        """Another command may have restarted the folder, with other settings, since this one opened it."""
        require_same(self.folder, self.folder.read_study(), self.plan)

    @property
    def study(self) -> Study:
        return Study(**self.plan["settings"])

    @property
    def speaks(self) -> bool:
        return self.plan["model"]["frame_rate"] is not None

    @property
    def has_states(self) -> bool:
        """False for a model that only synthesises."""
        return self.plan["model"]["blocks"] > 0

    @cached_property
    def items(self) -> dict[str, Item]:
        """As recorded, so that a run means the same whatever happens to the stimulus file."""
        items = {}
        for item_id in self.plan["selected"]:
            stored = {field.name: self.plan["items"][item_id][field.name] for field in fields(Item)}
            items[item_id] = replace(Item(**stored), units=tuple(stored["units"]))
        return items

    @property
    def wanted(self) -> dict[str, Wanted]:
        """Every take that the settings ask for, by id. Ablations cover the main word arms alone."""
        study = self.study
        items = self.shard.own(self.items.values()) if self.shard else self.items.values()

        def applies(condition: str, item: Item) -> bool:
            ablated = item.set in ("core", "custom") and item.family in (REPEATED, CONTROL)
            return not condition or (
                ablated and (condition != ORACLE or "oracle_s" in self.plan["items"][item.id])
            )

        return {
            f"{item.id}_s{seed}{'@' * bool(condition)}{condition}": Wanted(item, seed, condition)
            for condition in ("", *study.conditions)
            for item in items
            if applies(condition, item)
            for seed in study.seeds
        }

    @property
    def to_capture(self) -> dict[str, Wanted]:
        study = self.study
        seeds = [min(study.seeds)] if study.method == "paper" else study.seeds
        return {
            take_id: want
            for take_id, want in self.wanted.items()
            if want.item.set in _CAPTURED_SETS and want.item.family in _CAPTURED_FAMILIES
            if want.item.k >= 2 and want.seed in seeds and not want.condition
        }

    @cached_property
    def model(self) -> Any:
        model = load_model(self.study.model_copy(update={"dtype": self.plan["model"]["dtype"]}))
        if model.revision != (was := self.plan["model"]["revision"]):
            raise UserError(
                f"{self.path} was made with revision {was} of {model.name}, and this is {model.revision}."
            )
        return model

    @property
    def judge_names(self) -> list[str]:
        """The main judge first."""
        study = self.study
        return list(dict.fromkeys([study.judge, *study.other_judges])) if study.judge else []

    def judge(self, name: str) -> "Judge":
        if name not in self._judges:
            from mechinterp.judge.hearing import load_judge

            note(f"Loading the judge {name}")
            judge = self._judges[name] = load_judge(name, self.study.device)
            for item in self.items.values():
                judge.check(item)
            # Each judge, revision and counting rule keeps its own records.
            key = digest([judge.revision, str(judging.VERSION)])
            self.plan["judges"][name] = {"revision": judge.revision, "records": f"heard/{key}"}
        return self._judges[name]

    def release_judges(self) -> None:
        self._judges.clear()

    def generated(self) -> Records:
        return self.folder.records(FRAMES)

    def heard(self, judge: str | None = None) -> Records:
        """What a judge heard in each take. A text model's takes carry their own transcript."""
        if not self.speaks:
            return self.generated()
        return self.folder.records(self.plan["judges"][judge or self.judge_names[0]]["records"])

    def unfinished(self) -> dict[str, tuple[int, int]]:
        """For each stage with takes left to do: how many, and of how many."""
        wanted = self.wanted.keys()
        left = {"synthesised": (wanted - self.generated().keys(), wanted)}
        left["judged"] = (
            {t for name in self.judge_names or [""] for t in wanted - self.heard(name).keys()},
            wanted,
        )
        if set(self.study.analyses) & set(STATE_ANALYSES):
            with States(self.folder.states_files()) as states:
                left["captured"] = self.to_capture.keys() - states.keys(), self.to_capture.keys()
        return {stage: (len(missing), len(needed)) for stage, (missing, needed) in left.items() if missing}

    def generated_takes(self) -> dict[str, Take]:
        made = self.generated()
        return {
            take_id: Take(
                take_id,
                want.item.text,
                np.array(made[take_id]["frames"]),
                want.seed,
                made[take_id]["hit_cap"],
            )
            for take_id, want in self.wanted.items()
            if take_id in made
        }

    def scored(
        self, judge: str | None = None, method: str | None = None, finished_only: bool = False
    ) -> pd.DataFrame:
        """The table of takes under one judge. Every wanted take must be there, unless `finished_only`."""
        made, heard, wanted, study = self.generated(), self.heard(judge), self.wanted, self.study
        if finished_only and not (
            wanted := {t: want for t, want in wanted.items() if t in made and t in heard}
        ):
            return pd.DataFrame()
        for command, records in ("synthesize", made), ("judge", heard):
            if missing := len(wanted.keys() - records.keys()):
                raise UserError(
                    f"{missing} of {len(wanted)} takes are not ready. Run: mechinterp {command} {self.path}"
                )
        rows = []
        for take_id, want in wanted.items():
            about = {
                "model": study.name,
                "architecture": self.plan["model"]["architecture"],
                "condition": want.condition,
                "take_id": take_id,
                "item_id": want.item.id,
                "seed": want.seed,
                "judge": judge or study.judge or "",
                "hit_cap": made[take_id]["hit_cap"],
                "frames": length_of(made[take_id]),
                "redraws": made[take_id]["redraws"],
            }
            # A text model's words come from its transcript, not from any sound.
            rows.append(heard[take_id] | about | ({} if self.speaks else {"words": None}))
        return score_takes(rows, self.items, method or study.method)

    @property
    def takes(self) -> pd.DataFrame:
        return self.scored()

    @property
    def copies(self) -> pd.DataFrame:
        """Each unit heard in each take, numbered from 1, with its times and frames."""
        rate, heard = self.plan["model"]["frame_rate"] or 1, self.heard()
        rows = []
        for take_id, want in self.wanted.items():
            units = set(want.item.counted_words)
            words = [word for word in heard.get(take_id, {}).get("words") or () if word[0] in units]
            rows += [(take_id, copy, *word) for copy, word in enumerate(words, 1)]
        table = pd.DataFrame(rows, columns=["take_id", "copy", "word", "start_s", "end_s"])
        start, end = (table[column].to_numpy(float) * rate for column in ("start_s", "end_s"))
        table = table.assign(first_frame=start.astype(int), last_frame=np.ceil(end - 1e-6).astype(int) - 1)
        return table if self.speaks else table.assign(start_s=np.nan, end_s=np.nan)

    @property
    def results(self) -> dict[str, pd.DataFrame]:
        return self.folder.results()

    @property
    def summary(self) -> dict[str, Any]:
        return self.folder.summary()

    @property
    def result(self) -> Result:
        return Result(self.results, self.summary)

    @property
    def coverage(self) -> str:
        """Changes whenever the settings ask for other takes or another judge, which outdates results."""
        return digest([*self.wanted, *self.judge_names])

    def _repr_html_(self) -> str:
        return self.result._repr_html_()

    def __repr__(self) -> str:
        return f"<run of {self.study.name} in {self.path}>"


def load_model(study: Study) -> Any:
    from mechinterp.backbones.registry import load, resolve

    resolve(study.model)
    note(f"Loading {study.name}")
    return load(
        study.model, study.device, study.dtype, study.voice, study.voice_text, **study.options
    ).reader()


def stage(
    work: Callable[Concatenate[Run, Arguments], Output],
) -> Callable[Concatenate[Run, Arguments], Output]:
    """Marks a function that writes to its run's folder."""

    @wraps(work)
    def guarded(run: Run, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Output:
        with run.working():
            return work(run, *arguments, **keywords)

    return guarded
