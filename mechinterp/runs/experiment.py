"""What an experiment is, and the registry that settings, stages, the report and the panel loop over."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from mechinterp.analysis.result import Result
from mechinterp.method import Method
from mechinterp.registered import imported, registry
from mechinterp.report.sections import Section

BUILT_IN = {
    "behavior": "mechinterp.experiments.behavior:BEHAVIOR",
    "likelihood": "mechinterp.experiments.likelihood:LIKELIHOOD",
    "rank": "mechinterp.experiments.rank:RANK",
    "jacobian": "mechinterp.experiments.jacobian:JACOBIAN",
    "probe": "mechinterp.experiments.probe:PROBE",
    "flatness": "mechinterp.experiments.flatness:FLATNESS",
    "circuit": "mechinterp.experiments.circuit:CIRCUIT",
    "patching": "mechinterp.experiments.patching:PATCHING",
}


@dataclass(frozen=True)
class Experiment:
    """docs/extending.md describes each field. Those that take one argument are given the `Workspace`."""

    run: Callable[[Any], Result]
    sections: tuple[Section, ...]
    default: bool = False  # in a study that lists no analyses
    needs_frames: bool = False  # so a model that makes a whole utterance at once cannot have it
    needs_states: bool = False
    apart: bool = False  # it makes takes of its own, so `analyze` neither runs it nor sets it aside
    settings: type[BaseModel] | None = None  # a table of the study file, under the experiment's name
    rests_on: tuple[str, ...] = ()  # further settings whose change outdates its results
    fixes: Callable[[Any], dict[str, Any]] | None = None  # from its settings, before any take is made
    check: Callable[[Any], object] | None = None  # raises before any work
    share: Callable[[Any], object] | None = None  # work that each shard can do on its own takes
    lacks: Callable[[Any], bool] | None = None  # whether any of that is left
    pool: Callable[[Mapping[str, Result], Method], Result] | None = None  # for a panel, by checkpoint


def experiments(names: Iterable[str] | None = None) -> dict[str, Experiment]:
    """Those of `names` that are installed, or all."""
    known = registry("experiments", BUILT_IN)
    return {
        name: imported(name, known[name]) for name in (known if names is None else names) if name in known
    }


def sections() -> list[Section]:
    return [section for experiment in experiments().values() for section in experiment.sections]
