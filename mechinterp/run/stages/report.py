"""The report stage, and the same report for results that belong to no one run."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.backbones.registry import PRESETS
from mechinterp.report import wording
from mechinterp.report.page import report_page
from mechinterp.report.reference import beside_counting
from mechinterp.report.sections import SECTIONS
from mechinterp.store.places import label
from mechinterp.store.run_folder import RunFolder, as_json, read_json
from mechinterp.run.stages.take_browser import browsable_takes
from mechinterp.run.run import Run


def shortfalls(run: Run) -> list[str]:
    """What the settings ask for that the results lack."""
    summary, analyses = run.current_summary(), run.study.analyses
    lines = [f"{count} of {total} takes are not {done}." for done, (count, total) in run.unfinished().items()]
    if absent := [wording.TITLES[name] for name in analyses if name not in summary]:
        lines.append(f"No results yet for: {', '.join(absent)}.")
    if run.outdated():
        lines.append("The settings have changed since some results were computed, so those are left out.")
    return lines and [*lines, "To finish it, give this folder to mechinterp run."]


def provenance_of(run: Run) -> dict[str, str]:
    plan, study = run.plan, run.study
    left_out = "; ".join(f"{item_id} ({reason})" for item_id, reason in plan["past_limit"].items())
    templates = run.current_summary().get("behavior", {}).get("unscorable_templates", ())
    entries = {
        "Checkpoint": f"{label(study.model)} ({plan['model']['revision']})",
        "Run on": f"{plan['model']['device']}, {plan['model']['dtype']}",
        "Items and seeds": f"{len(plan['selected'])} items; seeds {', '.join(map(str, study.seeds))}",
        "Left out as too long for the model": left_out,
        "Templates left out as unscorable": ", ".join(templates),
        "Sampling": ", ".join(
            f"{k} {v}" for k, v in plan["sampling"].items() if v is not None and v is not False
        ),
        "Judge": f"{label(study.judge)} ({plan['judges'][study.judge]['revision']})"
        if study.judge
        else "none: the model writes text",
        "Method": study.method,
        "Versions": ", ".join(f"{name} {number}" for name, number in plan["versions"].items()),
    }
    return {name: value for name, value in entries.items() if value}


def published_for(runs: Iterable[Run]) -> tuple[pd.DataFrame, str]:
    presets = {
        spelling.lower(): name for name, preset in PRESETS.items() for spelling in (name, preset.model)
    }
    return beside_counting({presets.get(run.study.model.lower(), ""): run.current_result() for run in runs})


def report(run: Run) -> Path:
    """Write report.html and figures/, from whatever the run holds so far, even while it is running."""
    title, takes = f"Does {run.study.name} lose count?", browsable_takes(run)
    page, figures = report_page(
        title, run.current_result(), provenance_of(run), shortfalls(run), published_for([run]), takes
    )
    for name, svg in figures.items():
        run.folder.write_file(f"figures/{name}.svg", svg)
    for name in {plot.name for section in SECTIONS.values() for plot in section.plots} - figures.keys():
        if (path := run.path / "figures" / f"{name}.svg").exists():
            run.folder.set_aside(path)
    run.folder.write_file(run.folder.report_path.name, page.encode())
    return run.folder.report_path


def write_results(
    out: Path,
    title: str,
    result: Result,
    provenance: Mapping[str, str],
    published: tuple[pd.DataFrame, str] | None = None,
) -> Path:
    """Each table as CSV, summary.json and report.html, side by side in `out`."""
    folder = RunFolder(out)
    listed = read_json(out / "summary.json").get("tables", ()) if (out / "summary.json").exists() else ()
    for name in set(listed) - result.tables.keys():
        folder.set_aside(folder.file(f"{name}.csv"))
    for name, table in result.tables.items():
        folder.write_table(name, table)
    folder.write_file("summary.json", as_json(result.summary | {"tables": list(result.tables)}).encode())
    page, _ = report_page(
        title, result, {**provenance, "mechinterp": version("mechinterp")}, published=published
    )
    folder.write_file(folder.report_path.name, page.encode())
    return folder.report_path
