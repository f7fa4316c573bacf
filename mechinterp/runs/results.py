"""results/: each experiment's tables and summary, with a record of what they were computed from."""

from collections.abc import Callable
from typing import Any

from mechinterp.analysis.result import Result
from mechinterp.errors import UserError
from mechinterp.runs.plan import Record
from mechinterp.store.run_folder import RunFolder, as_json, read_json, read_tables

_UNRECORDED = {  # each experiment's sections and settings, for results that were written without an entry
    "patching": (["patching"], ["patching", "budget_s"]),
    "rank": (["rank"], []),
    "jacobian": (["jacobian"], ["q_cells", "q_windows"]),
    "probe": (["probe"], []),
    "flatness": (["flatness", "pointing"], []),
    "likelihood": (["likelihood"], ["likelihood_model"]),
    "behavior": (["behavior", "extension", "period", "shuffled", "punctuation", "decoding"], []),
}


class Entry(Record):
    """One experiment's part. It is checked without the experiment, whose package may be gone."""

    sections: list[str]
    tables: list[str]
    rests_on: list[str]
    apart: bool
    basis: dict[str, str]  # digests of its settings, takes and clips


Basis = Callable[[Entry], dict[str, str]]


class Results:
    """As they are on disk now. `basis` gives the digests that an entry would have if computed again."""

    def __init__(self, folder: RunFolder, basis: Basis, covers: str) -> None:
        self._folder, self._basis, self._path = folder, basis, folder.path / "results"
        path = self._path / "summary.json"
        self._summary = read_json(path, "Delete it, and analyze again.") if path.exists() else {}
        self.entries = {name: Entry(**entry) for name, entry in self._summary.get("made_from", {}).items()}
        self.is_unrecorded = "tables" in self._summary and "made_from" not in self._summary
        if self.is_unrecorded:
            self._infer_entries(self._summary.get("covers", covers) == covers)

    def _infer_entries(self, is_current: bool) -> None:
        """Releases up to 0.2.1 recorded only which takes the results cover."""
        left = self._summary["tables"]
        for name, (sections, rests_on) in _UNRECORDED.items():
            tables = [x for x in left if name == "behavior" or x.startswith(tuple(sections))]
            left, sections = [x for x in left if x not in tables], [x for x in sections if x in self._summary]
            if sections:
                entry = Entry(
                    sections=sections, tables=tables, rests_on=rests_on, apart=name == "patching", basis={}
                )
                basis = self._basis(entry) if is_current or entry.apart else {"settings": ""}
                self.entries[name] = entry.but(basis=basis)

    def outdated(self) -> list[str]:
        """The experiments whose results are of other settings or takes. Deleted work is no change."""
        now = {name: self._basis(entry) for name, entry in self.entries.items()}
        return [
            name
            for name, x in self.entries.items()
            if any(x.basis.get(k, v) != v for k, v in now[name].items())
        ]

    def current_summary(self) -> dict[str, Any]:
        """The analyses of the run's takes stand or fall together."""
        outdated = self.outdated()
        fallen = any(not self.entries[name].apart for name in outdated)
        kept = {
            name: x for name, x in self.entries.items() if name not in outdated and (x.apart or not fallen)
        }
        return self._summary_of(kept) if kept or not outdated else {}

    def current(self) -> Result:
        summary = self.current_summary()
        return Result(read_tables(self._path, summary.get("tables", ())), summary)

    def _summary_of(self, entries: dict[str, Entry]) -> dict[str, Any]:
        if not self._summary:
            return {}
        dropped = {
            section for name, x in self.entries.items() if name not in entries for section in x.sections
        }
        return {key: part for key, part in self._summary.items() if key not in dropped} | {
            "made_from": {name: entry.model_dump() for name, entry in entries.items()},
            "tables": [table for entry in entries.values() for table in entry.tables],
        }

    def keep_only(self, names: list[str], about: dict[str, Any] | None = None) -> None:
        """Write the summary with these experiments alone, and set the others' tables aside."""
        self._summary |= about or {}
        self._summary.pop("covers", None)
        kept = {name: entry for name, entry in self.entries.items() if name in names}
        dropped = [table for name, x in self.entries.items() if name not in kept for table in x.tables]
        self._summary, self.entries = self._summary_of(kept), kept
        self._folder.write_file("results/summary.json", as_json(self._summary).encode())
        for table in dropped:
            self._folder.set_aside(self._folder.file("results", f"{table}.csv"))

    def add(self, name: str, result: Result, rests_on: list[str], apart: bool, about: dict[str, Any]) -> None:
        others = {
            x for key, entry in self.entries.items() if key != name for x in (*entry.tables, *entry.sections)
        }
        if taken := others & {*result.tables, *result.summary}:
            raise UserError(
                f"The experiment {name} gives {min(taken)!r}, which is another's table or section."
            )
        old = self.entries.get(name)
        for table, content in result.tables.items():
            self._folder.write_table(f"results/{table}", content)
        if old:  # what it no longer gives goes out under no name
            tables, sections = (
                set(old.tables) - result.tables.keys(),
                set(old.sections) - result.summary.keys(),
            )
            self.entries[""] = old.but(tables=list(tables), sections=list(sections))
        entry = Entry(
            sections=list(result.summary),
            tables=list(result.tables),
            rests_on=rests_on,
            apart=apart,
            basis={},
        )
        self.entries[name] = entry.but(basis=self._basis(entry))
        self.keep_only(list(filter(None, self.entries)), about | result.summary)
