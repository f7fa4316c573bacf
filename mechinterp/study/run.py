"""One run: its folder, what it is to hold, and the model and judges, loaded when first needed."""

from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd

from mechinterp import judge as judging
from mechinterp.errors import UserError
from mechinterp.judge.scoring import score_takes
from mechinterp.stimuli import CONTROL, REPEATED, Item
from mechinterp.store.run_folder import Records, RunFolder, digest
from mechinterp.study import selection
from mechinterp.study.progress import note
from mechinterp.study.settings import Study
from mechinterp.take import Take

if TYPE_CHECKING:
    from mechinterp.backbones.protocol import Backbone
    from mechinterp.judge.hearing import Judge

FRAMES = "frames"  # the folder of generated tokens
_CAPTURED_SETS = ("core", "extension", "custom")
_CAPTURED_FAMILIES = (REPEATED, CONTROL, "sentence_rep")


class Wanted(NamedTuple):
    item: Item
    seed: int
    condition: str


class Run:
    """Read `takes`, `results` and `summary` from a finished one."""

    def __init__(self, path: str | Path, plan: dict[str, Any] | None = None) -> None:
        self.folder = RunFolder(path)
        self.path = self.folder.path
        self.plan = plan or self.folder.read_study()
        self._judges: dict[str, Judge] = {}

    @classmethod
    def prepare(cls, study: Study, path: str | Path) -> Self:
        """Start a run or reopen it with these settings. Every check comes before any writing."""
        folder = RunFolder(path)
        folder.require_ours_and_writable()
        items = selection.items(study.sets, study.stimuli, study.families, study.templates, study.counts)
        from mechinterp.study.audit import words_missed

        deaf_to = sorted(words_missed(Path(study.audit))) if study.audit else []
        model = _load_model(study)
        from mechinterp.study.plan import differences, make_plan

        if model.frame_rate is None and (study.judge or study.other_judges):
            raise UserError(f"{study.name} writes text, so it needs no judge. Remove that setting.")
        if model.frame_rate is not None:
            study = study.model_copy(update={"judge": study.judge or model.default_judge})
        plan: dict[str, Any] = make_plan(study, model, items) | {"judges": {}, "deaf_to": deaf_to}
        old_settings = {}
        if folder.study_path.exists():
            old = folder.read_study()
            old_settings = old["settings"]
            if folder.has_records(FRAMES) or "design" in old["frozen"]:
                if changed := differences(old, plan, bool(folder.states_files())):
                    more = f" (and {len(changed) - 3} more)" if len(changed) > 3 else ""
                    raise UserError(
                        f"Cannot resume {folder.path}: {'; '.join(changed[:3])}{more}. Choose another --out."
                    )
                plan |= {
                    "items": old["items"] | plan["items"],
                    "judges": old["judges"],
                    "frozen": old["frozen"],
                }
        run = cls(path, plan)
        run.model = model
        for name in run.judge_names:
            run.judge(name)
        if "likelihood" in study.analyses:
            from mechinterp.study.likelihood import language_model

            language_model(study.likelihood_model, "cpu")
        if (
            any(old_settings.get(key) != plan["settings"][key] for key in ("patching", "judge"))
            and "patching" in folder.summary()
        ):
            folder.write_results(
                {}, {}, patching=True
            )  # outdated; its takes stay, so patching again is quick
        folder.write_study(plan)
        if plan["past_limit"]:
            first, reason = next(iter(plan["past_limit"].items()))
            count = len(plan["past_limit"])
            note(f"Leaving out {count} items too long for the model, such as {first} ({reason}).")
        return run

    @property
    def study(self) -> Study:
        return Study(**self.plan["settings"])

    @property
    def speaks(self) -> bool:
        return self.plan["model"]["frame_rate"] is not None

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
        ablated = {
            i.id
            for i in self.items.values()
            if i.set in ("core", "custom") and i.family in (REPEATED, CONTROL)
        }
        return {
            f"{item.id}_s{seed}{'@' * bool(condition)}{condition}": Wanted(item, seed, condition)
            for condition in ("", *study.conditions)
            for item in self.items.values()
            if not condition or item.id in ablated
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
    def model(self) -> "Backbone":
        model = _load_model(self.study.model_copy(update={"dtype": self.plan["model"]["dtype"]}))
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

    def scored(self, judge: str | None = None, method: str | None = None) -> pd.DataFrame:
        """The table of takes under one judge. Every wanted take must be there."""
        made, heard, wanted, study = self.generated(), self.heard(judge), self.wanted, self.study
        for stage, records in ("synthesize", made), ("judge", heard):
            if missing := len(wanted.keys() - records.keys()):
                raise UserError(
                    f"{missing} of {len(wanted)} takes are not ready. Run: mechinterp {stage} {self.path}"
                )
        rows = []
        for take_id, want in wanted.items():
            hearing = dict(heard[take_id])
            words = hearing.pop("words")
            rows.append(
                hearing
                | {
                    "model": study.name,
                    "architecture": self.plan["model"]["architecture"],
                    "condition": want.condition,
                    "take_id": take_id,
                    "item_id": want.item.id,
                    "seed": want.seed,
                    "judge": judge or study.judge or "",
                    "heard": [word for word, *_ in words] if self.speaks and words is not None else None,
                    "hit_cap": made[take_id]["hit_cap"],
                    "frames": len(made[take_id]["frames"]),
                    "redraws": made[take_id]["redraws"],
                }
            )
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

    def __repr__(self) -> str:
        return f"<run of {self.study.name} in {self.path}>"


def _load_model(study: Study) -> "Backbone":
    from mechinterp.backbones.registry import load, resolve

    resolve(study.model)
    note(f"Loading {study.name}")
    return load(study.model, study.device, study.dtype).reader()
