"""Every stage in turn. Each stage's libraries load only when it starts, so mistakes surface fast."""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mechinterp.errors import UserError
from mechinterp.progress import note
from mechinterp.runs import selection
from mechinterp.runs.conditions import is_from_python
from mechinterp.runs.experiment import experiments
from mechinterp.runs.run import Run, load_model
from mechinterp.runs.settings import QUICK, Study
from mechinterp.runs.shards import Shard
from mechinterp.runs.workspace import Workspace
from mechinterp.store.run_folder import RunFolder

Source = str | Path | None  # a study file or a run folder


def resolved(study: Source, out: str | Path | None, settings: dict[str, Any]) -> tuple[Study, Path]:
    """The settings and the folder that a study file, a run folder or the settings alone stand for."""
    path = None if study is None else Path(study)
    if path and path.is_dir():
        return Run(path).study.updated(**settings), Path(out or path)
    chosen = (
        Study.read(path, **settings)
        if path
        else Study.of(settings if "model" in settings else QUICK | settings)
    )
    # From the model as written: two checkpoints in different folders may share a label.
    written = settings.get("name") or settings.get("model") or str(chosen.name)
    name = path.stem if path and "model" not in settings else re.sub(r"[^\w.-]+", "-", written)
    return chosen, Path(out or Path("artifacts") / name.strip(".-"))


def start(study: Study, path: str | Path, shard: Shard | None = None) -> Workspace:
    """Start a run, or reopen it with these settings. Every check comes before any writing."""
    (folder := RunFolder(path)).require_ours_and_writable()
    if shard and any(study.condition(x) for x in study.conditions if is_from_python(x)):
        raise UserError("A condition that is made in Python runs in one process. Remove shard, or executor.")
    items = selection.items(study.sets, study.stimuli, study.families, study.templates, study.counts)
    deaf_to = sorted(selection.words_missed(Path(study.audit))) if study.audit else []
    model = load_model(study)
    from mechinterp.engine.conformance import require_conformance
    from mechinterp.runs.planning import make_plan

    work = Workspace(path, make_plan(study, model, items, deaf_to).continuing(folder), model, shard)
    with work.fast_paths():
        require_conformance(model, [item.text for item in work.items.values()])
    for name, experiment in experiments().items():
        if experiment.check and (name in work.study.analyses or experiment.apart):
            experiment.check(work)
    plan = work.plan.but(judges=work.plan.judges | {name: work.listener(name) for name in work.judges})
    with nullcontext() if shard else folder.locked(note):
        work.adopt(plan.continuing(folder))
    if plan.past_limit:
        first, reason = next(iter(plan.past_limit.items()))
        note(f"Leaving out {len(plan.past_limit)} items too long for the model, such as {first} ({reason}).")
    return work


def workspace(
    study: Source = None, out: str | Path | None = None, shard: str | None = None, **settings: Any
) -> Workspace:
    part = None if shard is None else Shard.parse(shard)
    if study is not None and Path(study).is_dir() and not settings and out is None:
        return Workspace(study, shard=part)
    return start(*resolved(study, out, settings), part)


def _per_take_stages(work: Workspace) -> None:
    from mechinterp.runs.stages import capture, judge, synthesize

    synthesize.synthesize(work)
    judge.judge(work)
    work.loaded_judges.clear()
    if work.needs_states:
        capture.capture(work)


def finish(work: Workspace) -> bool:
    """Whatever the run, or its shard, still lacks. True if this process went on to write the results."""
    chosen = experiments(work.study.analyses)
    if work.shard:
        if work.requests:
            _per_take_stages(work)
            for share in (x.share for x in chosen.values() if x.share):
                with work.working():
                    share(work)
        work = Workspace.on(work)
        if work.unfinished() or any(x.lacks(work) for x in chosen.values() if x.lacks):
            note("This shard is done. The last one to finish will write the results.")
            return False
    from mechinterp.runs.stages import analyze, report

    with work.working():
        _per_take_stages(work)
        analyze.analyze(work)
        for name in (name for name, experiment in chosen.items() if experiment.apart):
            work.perform(name)
        report.report(work)
    return True


def prepare(
    study: Source = None, out: str | Path | None = None, shard: str | None = None, **settings: Any
) -> Run:
    """Open the run for a study file, a run folder, or the settings alone."""
    return workspace(study, out, shard, **settings).reader()


def run(
    study: Source = None, out: str | Path | None = None, shard: str | None = None, **settings: Any
) -> Run:
    """Run a study from synthesis to report, doing only what the folder `out` still lacks.

    `study` is a study file or an earlier run's folder, and keywords are settings that override it.
    With neither a study nor a model, this is the quick study of `demo`. `shard` is "I/N".
    """
    finish(work := workspace(study, out, shard, **settings))
    return work.reader()
