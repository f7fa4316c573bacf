"""Every stage in turn. Each stage's libraries load only when it starts, so mistakes surface fast."""

import re
from pathlib import Path
from typing import Any

from mechinterp.errors import UserError
from mechinterp.store.atomic import write_text
from mechinterp.study.run import Run
from mechinterp.study.settings import QUICK, STATE_ANALYSES, Study


def prepare(study: str | Path | None = None, out: str | Path | None = None, **settings: Any) -> Run:
    """Open the run for a study file, a run folder, or the settings alone."""
    path = None if study is None else Path(study)
    if path and path.is_dir():
        existing = Run(path)
        if not settings and out is None:
            existing.folder.require_ours_and_writable()
            return existing
        return Run.prepare(existing.study.updated(**settings), out or path)
    if path:
        chosen = Study.read(path, **settings)
    else:
        chosen = Study.of(settings if "model" in settings else {"model": "demo"} | QUICK | settings)
    name = path.stem if path and "model" not in settings else re.sub(r"[^\w.-]+", "-", str(chosen.name))
    return Run.prepare(chosen, out or Path("artifacts") / name.strip(".-"))


def report(run: Run) -> Path:
    from mechinterp.report.page import report_page

    if not (summary := run.summary):
        raise UserError(f"{run.path} has no results yet. Run: mechinterp analyze {run.path}")
    page, figures = report_page(run.plan, summary, run.results)
    for name, svg in figures.items():
        write_text(run.folder.file("figures", f"{name}.svg"), svg)
    write_text(run.folder.report_path, page)
    return run.folder.report_path


def run(study: str | Path | None = None, out: str | Path | None = None, **settings: Any) -> Run:
    """Run a study from synthesis to report, doing only what the folder `out` still lacks.

    `study` is a study file or an earlier run's folder, and keywords are settings that override it.
    With neither a study nor a model, this is the quick study of `demo`.
    """
    opened = prepare(study, out, **settings)
    from mechinterp.study import analysing, capturing, judging, synthesis

    synthesis.synthesize(opened)
    judging.judge(opened)
    opened.release_judges()
    if set(opened.study.analyses) & set(STATE_ANALYSES):
        capturing.capture(opened)
    analysing.analyze(opened)
    if "patching" in opened.study.analyses:
        from mechinterp.study.patching import patch_counts

        patch_counts(opened)
    report(opened)
    return opened
