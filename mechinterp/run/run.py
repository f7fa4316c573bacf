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
from mechinterp.accel.switch import fast_paths, fast_paths_are_on
from mechinterp.errors import UserError, out_of_memory
from mechinterp.judge.labels import PAPER_MIN_RMS
from mechinterp.judge.scoring import score_takes
from mechinterp.stimuli import CONTROL, REPEATED, Item
from mechinterp.store.places import distinct_labels, label
from mechinterp.store.run_folder import Records, RunFolder, as_json, digest, read_tables
from mechinterp.store.states import States
from mechinterp.run.conditions import ORACLE
from mechinterp.study.locations import as_stored
from mechinterp.progress import note
from mechinterp.study.resuming import FRAMES, continued, read_plan, require_same
from mechinterp.run.settings import STATE_ANALYSES, Study
from mechinterp.run.shards import Shard
from mechinterp.take import Take

if TYPE_CHECKING:
    from mechinterp.judge.hearing import Judge

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")
PARTS = ("analyses", "patching")  # of the results, each written on its own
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
        self.plan = plan or read_plan(self.folder)
        self.shard = shard
        self._follows_folder = plan is None
        self._judges: dict[str, Judge] = {}

    @contextmanager
    def working(self) -> Iterator[None]:
        """Keep other commands out of the folder meanwhile. Shards share it, and take no lock."""
        with nullcontext() if self.shard else self.folder.locked(note):
            self.require_unchanged()
            stored = read_plan(self.folder)
            if stored["settings"] != self.plan["settings"]:  # another command came between
                if self._follows_folder:
                    self.plan = stored
                    vars(self).pop("items", None)
                else:
                    self.plan = continued(self.folder, self.plan)
                    self.save_plan()
            try:
                with self.fast_paths():
                    yield
            except RuntimeError as error:
                if type(error).__name__ == "OutOfMemoryError":  # by name, so that torch need not be loaded
                    raise out_of_memory(str(self.study.name)) from error
                raise

    def require_unchanged(self) -> None:
        """Another command may have restarted the folder, with other settings, since this one opened it."""
        require_same(self.folder, read_plan(self.folder), self.plan)

    def save_plan(self) -> None:
        summary = self.folder.summary()
        if summary and "made_from" not in summary and self.folder.study_path.exists():
            before = Run(self.path)  # the last moment at which these results' settings are known
            made_from = {
                part: before.basis(part) if before.is_current(part) else {"settings": ""} for part in PARTS
            }
            self.folder.write_summary(summary | {"made_from": made_from})
        self.folder.write_study(as_stored(self.plan, self.path))

    def fast_paths(self) -> fast_paths:
        return fast_paths(fast_paths_are_on() and self.study.fast_paths)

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
            # Each revision keeps its own records. What a run has heard stands when the counting rule changes.
            new = {
                "revision": judge.revision,
                "records": f"heard/{digest([judge.revision, str(judging.VERSION)])}",
            }
            known = (entry for entry in self.plan["judges"].values() if entry["revision"] == judge.revision)
            self.plan["judges"][name] = next(known, new)
        return self._judges[name]

    @property
    def judge_labels(self) -> dict[str, str]:
        return distinct_labels(self.judge_names)

    def judge_called(self, name: str) -> str:
        for judge, its_label in self.judge_labels.items():
            if str(name) in (judge, its_label) or str(Path(name).expanduser().resolve()) == judge:
                return judge
        raise UserError(f"{name} has not heard {self.path}. Run: mechinterp judge {self.path} --judge {name}")

    @property
    def maker(self) -> tuple:
        """Runs with the same maker hold takes of one checkpoint."""
        return self.plan["model"]["revision"], self.plan["model"]["dtype"], self.plan["sampling"]

    def holds_current_states(self, path: Path) -> bool:
        """Whether a file holds this model's states, of the takes as they are now."""
        model, made = self.plan["model"], self.generated()
        about = {"revision": model["revision"], "dtype": model["dtype"], **self.plan["capture"]}
        with States([path]) as states:
            pairs = ((states[t].frames.ravel(), np.ravel(made[t]["frames"])) for t in states if t in made)
            alike = self.has_states and not states.difference(path, **about)
            return alike and all(np.array_equal(*pair) for pair in pairs)

    def states_files(self) -> list[Path]:
        return list(filter(self.holds_current_states, self.folder.states_files()))

    def release_judges(self) -> None:
        self._judges.clear()

    def generated(self) -> Records:
        return self.folder.records(FRAMES)

    def heard(self, judge: str | None = None) -> Records:
        """What a judge heard in each take. A text model's takes carry their own transcript."""
        if not self.speaks:
            return self.generated()
        made = self.generated()
        heard = self.folder.records(self.plan["judges"][judge or self.judge_names[0]]["records"])
        return {t: x for t, x in heard.items() if t in made and x.get("take") == made[t].get("key")}

    def unfinished(self) -> dict[str, tuple[int, int]]:
        """For each stage with takes left to do: how many, and of how many."""
        wanted = self.wanted.keys()
        left = {"synthesised": (wanted - self.generated().keys(), wanted)}
        left["judged"] = (
            {t for name in self.judge_names or [""] for t in wanted - self.heard(name).keys()},
            wanted,
        )
        if set(self.study.analyses) & set(STATE_ANALYSES):
            with States(self.states_files()) as states:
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
        rows, heard_by = [], self.judge_labels.get(judge or study.judge or "", "")
        for take_id, want in wanted.items():
            about = {
                "model": study.name,
                "architecture": self.plan["model"]["architecture"],
                "condition": want.condition,
                "take_id": take_id,
                "item_id": want.item.id,
                "seed": want.seed,
                "judge": heard_by,
                "hit_cap": made[take_id]["hit_cap"],
                "frames": length_of(made[take_id]),
                "redraws": made[take_id]["redraws"],
            }
            if "clip" not in heard[take_id]:  # heard by the first counting rule, whose counts it keeps
                about["min_rms"] = PAPER_MIN_RMS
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
        takes, rows = self.scored(finished_only=True), []
        counted = set(takes.take_id[~takes.degenerate]) if len(takes) else set()
        for take_id, want in self.wanted.items():
            units = set(want.item.counted_words if take_id in counted else ())
            words = [word for word in heard.get(take_id, {}).get("words") or () if word[0] in units]
            rows += [(take_id, copy, *word) for copy, word in enumerate(words, 1)]
        table = pd.DataFrame(rows, columns=["take_id", "copy", "word", "start_s", "end_s"])
        start, end = (table[column].to_numpy(float) * rate for column in ("start_s", "end_s"))
        table = table.assign(first_frame=start.astype(int), last_frame=np.ceil(end - 1e-6).astype(int) - 1)
        return table if self.speaks else table.assign(start_s=np.nan, end_s=np.nan)

    def basis(self, part: str) -> dict[str, str]:
        """Digests of what a part of the results rests on. Finished work that is absent gives none."""
        study, plan, wanted = self.study, self.plan, self.wanted
        judges = [plan["judges"][name]["revision"] for name in self.judge_names]
        shared = [study.name, self.maker, study.method, judges[:1]]
        if part == "patching":
            own = [item.text for item in self.items.values() if item.set == "custom"]
            return {"settings": digest([as_json([shared, study.patching.model_dump(), study.budget_s, own])])}
        chosen = [
            study.q_cells,
            study.q_windows,
            label(study.likelihood_model),
            plan["deaf_to"],
            plan["capture"],
        ]
        basis = {"settings": digest([as_json([shared, chosen, judges]), *wanted])}
        for name, field, records in ("takes", "key", self.generated()), ("clips", "clip", self.heard()):
            if wanted.keys() <= records.keys():
                basis[name] = digest(records[take_id].get(field, "") for take_id in wanted)
        return basis

    def is_current(self, part: str) -> bool:
        summary = self.folder.summary()
        if "made_from" in summary:
            was, now = summary["made_from"].get(part), self.basis(part)
            return was is None or all(was.get(k, now[k]) == now[k] for k in now)
        covers = digest([*self.wanted, *self.judge_names])  # all that results used to record
        return part == "patching" or summary.get("covers", covers) == covers

    def write_results(self, part: str, result: Result) -> None:
        self.save_plan()
        made_from = self.folder.summary().get("made_from", {}) | {part: self.basis(part)}
        summary = {"model": self.study.name, **result.summary, "made_from": made_from}
        self.folder.write_results(result.tables, summary, patching=part == "patching")

    def outdated(self) -> list[str]:
        """The parts of the results that were computed for other settings or takes."""
        summary = self.folder.summary()
        present = (part for part, key in zip(PARTS, ("method", "patching"), strict=True) if key in summary)
        return [part for part in present if not self.is_current(part)]

    def current_summary(self) -> dict[str, Any]:
        summary, outdated = self.folder.summary(), self.outdated()

        def kept(name: str) -> bool:
            return PARTS[name.startswith("patching")] not in outdated

        current = {name: part for name, part in summary.items() if kept(name)}
        tables = list(filter(kept, summary.get("tables", ())))
        if not current.keys() & {"method", "patching"}:
            return {}
        return {"model": self.study.name} | current | {"tables": tables}

    def current_result(self) -> Result:
        summary = self.current_summary()
        return Result(read_tables(self.path / "results", summary.get("tables", ())), summary)

    def _require_results(self) -> None:
        if outdated := self.outdated():
            command = "patch" if outdated == ["patching"] else "run"
            message = (
                f"The results in {self.path} ({' and '.join(outdated)}) are of other settings or takes than "
                f"it has now. Run: mechinterp {command} {self.path}"
            )
            if not self.current_summary():
                raise UserError(message)
            note(message)

    @property
    def results(self) -> dict[str, pd.DataFrame]:
        return self.result.tables

    @property
    def summary(self) -> dict[str, Any]:
        self._require_results()
        return self.current_summary()

    @property
    def result(self) -> Result:
        self._require_results()
        return self.current_result()

    def _repr_html_(self) -> str:
        return self.current_result()._repr_html_()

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
