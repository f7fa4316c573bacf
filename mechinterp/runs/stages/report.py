"""The report stage."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.backbones.registry import PRESETS
from mechinterp.report.page import report_page
from mechinterp.report.reference import beside_counting
from mechinterp.runs.experiment import experiments, sections
from mechinterp.runs.run import Run
from mechinterp.runs.stages.take_browser import browsable_takes
from mechinterp.store.places import label


def shortfalls(run: Run) -> list[str]:
    """What the settings ask for that the results lack."""
    done = (stored := run.stored_results()).current_summary().get("made_from", {})
    lines = [f"{count} of {total} takes are not {done}." for done, (count, total) in run.unfinished().items()]
    if absent := [
        x.sections[0].title for name, x in experiments(run.study.analyses).items() if name not in done
    ]:
        lines.append(f"No results yet for: {', '.join(absent)}.")
    if stored.outdated():
        lines.append("The settings have changed since some results were computed, so those are left out.")
    return lines and [*lines, "To finish it, give this folder to mechinterp run."]


def provenance_of(run: Run, result: Result) -> dict[str, str]:
    plan, study = run.plan, run.study
    templates = result.summary.get("behavior", {}).get("unscorable_templates", ())
    judge = study.judge and f"{label(study.judge)} ({plan.judges[study.judge].revision})"
    entries = {
        "Checkpoint": f"{label(study.model)} ({plan.model.revision})",
        "Run on": f"{plan.model.device}, {plan.model.dtype}",
        "Items and seeds": f"{len(plan.selected)} items; seeds {', '.join(map(str, study.seeds))}",
        "Left out as too long for the model": "; ".join(f"{k} ({v})" for k, v in plan.past_limit.items()),
        "Templates left out as unscorable": ", ".join(templates),
        "Sampling": ", ".join(
            f"{k} {v}" for k, v in plan.sampling.items() if v is not None and v is not False
        ),
        "Judge": judge or "none: the model writes text",
        "Method": study.method,
        "Versions": ", ".join(f"{name} {number}" for name, number in plan.versions.items()),
    }
    return {name: value for name, value in entries.items() if value}


def published_for(results: Mapping[Run, Result]) -> tuple[pd.DataFrame, str]:
    presets = {
        spelling.lower(): name for name, preset in PRESETS.items() for spelling in (name, preset.model)
    }
    return beside_counting({presets.get(run.study.model.lower(), ""): x for run, x in results.items()})


def report(run: Run) -> Path:
    """Write report.html and figures/, from whatever the run holds so far, even while it is running."""
    title, result = f"Does {run.study.name} lose count?", run.stored_results().current()
    about = provenance_of(run, result), shortfalls(run), published_for({run: result}), browsable_takes(run)
    page, figures = report_page(title, result, sections(), *about)
    for name, svg in figures.items():
        run.folder.write_file(f"figures/{name}.svg", svg)
    for name in {plot.name for section in sections() for plot in section.plots} - figures.keys():
        if (path := run.path / "figures" / f"{name}.svg").exists():
            run.folder.set_aside(path)
    run.folder.write_file(run.folder.report_path.name, page.encode())
    return run.folder.report_path
