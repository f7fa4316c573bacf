"""A run that is being worked on: its lock, judges and shard, and all that writes its plan and results."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from mechinterp import judge as judging
from mechinterp.analysis.result import Result
from mechinterp.analysis.stored import Store
from mechinterp.errors import UserError, out_of_memory
from mechinterp.judge.records import Judge
from mechinterp.progress import note
from mechinterp.runs.conditions import Request
from mechinterp.runs.experiment import experiments
from mechinterp.runs.plan import Listener, Plan
from mechinterp.runs.run import Run
from mechinterp.runs.shards import Shard
from mechinterp.stimuli import Item
from mechinterp.store.run_folder import digest
from mechinterp.switch import fast_paths, fast_paths_are_on

if TYPE_CHECKING:
    from mechinterp.backbones.protocol import Model

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")


class Workspace(Run):
    states: Store  # while experiments run: each captured take whose states are finite

    def __init__(
        self,
        path: str | Path,
        plan: Plan | None = None,
        model: "Model | None" = None,
        shard: Shard | None = None,
    ) -> None:
        super().__init__(path, plan, model)
        self.folder.require_ours_and_writable()
        self.shard, self.loaded_judges = shard, dict[str, Judge]()

    @classmethod
    def on(cls, run: Run | str | Path) -> Self:
        """With the run's own model, so that a user's changes to it count."""
        return cls(run.path, run._plan, run.model) if isinstance(run, Run) else cls(run)

    def reader(self) -> Run:
        return Run(self.path, self._plan, self._model)

    def _requests_for(self, items: Iterable[Item]) -> dict[str, Request]:
        return super()._requests_for(self.shard.own(items) if self.shard else items)

    def fast_paths(self) -> fast_paths:
        return fast_paths(fast_paths_are_on() and self.study.fast_paths)

    def require_unchanged(self) -> Plan:
        """The folder's plan. Another command may have restarted it with other settings meanwhile."""
        self.plan.require_same(stored := Plan.read(self.folder), self.folder)
        return stored

    @contextmanager
    def working(self) -> Iterator[None]:
        """Keep other commands out of the folder meanwhile. Shards share it, and take no lock."""
        with nullcontext() if self.shard else self.folder.locked(note), self.fast_paths():
            came_between = self.require_unchanged().settings.model_dump() != self.study.model_dump()
            self._plan = self._plan and self._plan.continuing(self.folder)
            # The first releases stored absolute paths, which writing the plan again takes out.
            if came_between or "places" not in self.folder.read_study():
                self.adopt(self.plan)
            try:
                yield
            except RuntimeError as error:
                if type(error).__name__ == "OutOfMemoryError":  # by name, so that torch need not be loaded
                    raise out_of_memory(str(self.study.name)) from error
                raise

    def adopt(self, plan: Plan) -> None:
        if self.folder.study_path.exists():
            old, new = Run(self.path), Run(self.path, plan)
            if (results := old.stored_results()).is_unrecorded:
                results.keep_only(list(results.entries))  # the last moment at which their settings are known
            if any(getattr(old, x) != getattr(new, x) for x in ("requests", "maker", "method")):
                for table in ("takes.csv", "copies.csv"):
                    self.folder.set_aside(self.path / table)
        plan.write(self.folder)
        self._plan = plan if self._plan else None

    def listener(self, name: str) -> Listener:
        """Loads the judge. Each revision has its own records, which stand when the counting rule changes."""
        if name not in self.loaded_judges:
            from mechinterp.judge.loading import load_judge

            note(f"Loading the judge {name}")
            self.loaded_judges[name] = load_judge(name, self.study.device)
            for item in self.items.values():
                self.loaded_judges[name].check(item)
        revision = self.loaded_judges[name].revision
        new = Listener(revision=revision, records=f"heard/{digest([revision, str(judging.VERSION)])}")
        return next((known for known in self.plan.judges.values() if known.revision == revision), new)

    def judge(self, name: str) -> Judge:
        if (listener := self.listener(name)) != self.plan.judges.get(name):
            self.adopt(self.plan.but(judges=self.plan.judges | {name: listener}))
        return self.loaded_judges[name]

    def perform(self, name: str) -> Result:
        """Run an experiment and write its results at once, so that a later failure does not cost them."""
        experiment, result = experiments([name])[name], Result()
        result.add(name, own := experiment.run(self))
        rests_on = [*([name] if experiment.settings else []), *experiment.rests_on]
        about: dict[str, Any] = {"model": self.study.name, "method": self.study.method}
        self.stored_results().add(name, result, rests_on, experiment.apart, about)
        return own


def perform_alone(run: Run | str | Path, name: str) -> Result:
    """An experiment that makes takes of its own, for a caller in Python."""
    from mechinterp.backbones.protocol import autoregressive  # with torch

    if autoregressive((work := Workspace.on(run)).model).is_hooked:
        raise UserError("This would store a hooked model's results as the run's. Remove your hooks first.")
    with work.working():
        return work.perform(name)


def stage(
    work: Callable[Concatenate[Workspace, Arguments], Output],
) -> Callable[Concatenate[Workspace, Arguments], Output]:
    """Marks a function that writes to its run's folder."""

    @wraps(work)
    def guarded(space: Workspace, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Output:
        with space.working():
            return work(space, *arguments, **keywords)

    return guarded
