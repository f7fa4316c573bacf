"""Every stage in turn. Each stage's libraries load only when it starts, so mistakes surface fast."""

import gc
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mechinterp.errors import UserError, unknown
from mechinterp.study.preparing import open_run
from mechinterp.progress import note
from mechinterp.run.run import Run
from mechinterp.run.settings import QUICK, STATE_ANALYSES, Study
from mechinterp.run.shards import Shard


def resolved(
    study: str | Path | None, out: str | Path | None, settings: dict[str, Any]
) -> tuple[Study, Path]:
    """The settings and the folder that a study file, a run folder or the settings alone stand for."""
    path = None if study is None else Path(study)
    if path and path.is_dir():
        return Run(path).study.updated(**settings), Path(out or path)
    if path:
        chosen = Study.read(path, **settings)
    else:
        chosen = Study.of(settings if "model" in settings else {"model": "demo"} | QUICK | settings)
    # From the model as written: two checkpoints in different folders may share a label.
    written = settings.get("name") or settings.get("model") or str(chosen.name)
    name = path.stem if path and "model" not in settings else re.sub(r"[^\w.-]+", "-", written)
    return chosen, Path(out or Path("artifacts") / name.strip(".-"))


def prepare(
    study: str | Path | None = None, out: str | Path | None = None, shard: str | None = None, **settings: Any
) -> Run:
    """Open the run for a study file, a run folder, or the settings alone."""
    part = None if shard is None else Shard.parse(shard)
    if study is not None and Path(study).is_dir() and not settings and out is None:
        existing = Run(study, shard=part)
        existing.folder.require_ours_and_writable()
        return existing
    return open_run(*resolved(study, out, settings), part)


def _per_take_stages(run: Run) -> None:
    from mechinterp.run.stages import capture as capturing
    from mechinterp.run.stages import judge as judging
    from mechinterp.run.stages import synthesize as synthesis

    synthesis.synthesize(run)
    judging.judge(run)
    run.release_judges()
    if set(run.study.analyses) & set(STATE_ANALYSES):
        capturing.capture(run)


def _work_on_shard(run: Run) -> bool:
    """True if no shard has anything left to do."""
    from mechinterp.experiments.jacobian.measuring import measured_maps, pending_maps

    with_maps = "jacobian" in run.study.analyses
    if run.wanted:
        _per_take_stages(run)
        if with_maps:
            measured_maps(run)
    whole = Run(run.path, run.plan)
    if whole.unfinished() or (with_maps and len(pending_maps(whole))):
        note("This shard is done. The last one to finish will write the results.")
        return False
    return True


def work(run: Run) -> None:
    """Whatever the run, or its shard, still lacks. The shard that finishes last goes on to the results."""
    if run.shard and not _work_on_shard(run):
        return
    run.shard = None
    from mechinterp.run.stages.analyze import analyze
    from mechinterp.run.stages.report import report

    with run.working():
        _per_take_stages(run)
        analyze(run)
        if "patching" in run.study.analyses:
            from mechinterp.experiments.patching.procedure import patch_counts

            patch_counts(run)
        report(run)


def run(
    study: str | Path | None = None, out: str | Path | None = None, shard: str | None = None, **settings: Any
) -> Run:
    """Run a study from synthesis to report, doing only what the folder `out` still lacks.

    `study` is a study file or an earlier run's folder, and keywords are settings that override it.
    With neither a study nor a model, this is the quick study of `demo`. `shard` is "I/N".
    """
    work(opened := prepare(study, out, shard, **settings))
    return opened


def run_many(
    studies: Iterable[str | Path | None],
    out: str | Path | None = None,
    executor: str = "local",
    workers: int | None = None,
    shard: str | None = None,
    **settings: Any,
) -> list[Run]:
    """Several studies, one after another or on Ray. Each of several gets its own folder inside `out`."""
    if executor not in ("local", "ray"):
        raise unknown("executor", executor, ["local", "ray"])
    if shard and executor == "ray":
        raise UserError("Ray makes its own shards. Remove --shard, or --executor.")
    if workers is not None and executor != "ray":
        raise UserError("--workers needs --executor ray.")
    studies = list(studies)
    if len(studies) == 1 and executor == "local":
        return [run(studies[0], out, shard, **settings)]
    planned = [resolved(study, out if len(studies) == 1 else None, settings) for study in studies]
    if out and len(studies) > 1:
        planned = [(study, Path(out) / folder.name) for study, folder in planned]
    if len({folder.resolve() for _, folder in planned}) < len(planned):
        raise UserError("Two of these studies would share a folder. Give their files different names.")
    part = None if shard is None else Shard.parse(shard)
    if executor == "ray":
        from mechinterp.run.ray_cluster import run_on_ray

        run_on_ray(planned, workers)
        return [Run(folder) for _, folder in planned]
    runs = []
    for study, folder in planned:
        work(opened := open_run(study, folder, part))
        runs.append(Run(folder, shard=opened.shard))
        del opened  # with its model, before the next one loads
        gc.collect()
    return runs
