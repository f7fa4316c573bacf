"""`figures`: figures and tables for a paper."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.errors import UserError, unknown
from mechinterp.flow import report as flow
from mechinterp.progress import note
from mechinterp.report.markup import as_latex, as_markdown
from mechinterp.report.sections import Section, present
from mechinterp.report.style import FORMATS, WIDTHS, as_image
from mechinterp.runs.experiment import sections
from mechinterp.runs.run import Run
from mechinterp.runs.stages.report import shortfalls
from mechinterp.store.exports import write_exports
from mechinterp.store.run_folder import as_json, digest, read_results
from mechinterp.store.tables import as_csv
from mechinterp.tools import audit, panel

Source = str | Path | Run | Result


def every_section() -> list[Section]:
    return [*panel.SECTIONS, *sections(), *audit.SECTIONS, *flow.SECTIONS]


def _result_of(source: Source) -> Result | None:
    """None for transcripts and clips, which have results only as a panel."""
    if isinstance(source, Result):
        return source
    path = source.path if isinstance(source, Run) else Path(source)
    if (path / "study.json").exists():
        if not (result := (run := Run(path)).result).summary:
            raise UserError(f"{path} has no results yet. Run: mechinterp analyze {path}")
        if lines := shortfalls(run):
            note(f"{path} is not finished. {' '.join(lines)}")
        return result
    return Result(*read_results(path)) if (path / "summary.json").exists() else None


def figure_tables(source: Source) -> dict[str, pd.DataFrame]:
    """By figure, the table behind each one that a run, a result or a folder of results allows."""
    if (result := _result_of(source)) is None:
        raise UserError(f"{source} is neither a run nor a folder of results.")
    return {plot.name: table for x in present(every_section(), result) for plot, table in x.figures(result)}


def _files(result: Result, formats: Sequence[str], widths: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    for section in present(every_section(), result):
        for plot, table in section.figures(result):
            yield f"{plot.name}.csv", as_csv(table).encode()
            for width in widths:
                drawn = plot.draw(table, width=WIDTHS[width]).figure
                yield from ((f"{plot.name}-{width}.{kind}", as_image(drawn, kind)) for kind in formats)
        for name in (name for name in section.tables if name in result.tables):
            yield f"tables/{name}.tex", as_latex(result.tables[name]).encode()
            yield f"tables/{name}.md", as_markdown(result.tables[name]).encode()


def _chosen(kind: str, given: str | Iterable[str], known: Iterable[str]) -> list[str]:
    names = [
        name.strip(". ").lower()
        for part in ([given] if isinstance(given, str) else given)
        for name in part.split(",")
    ]
    for name in set(names) - set(known):
        raise unknown(kind, name, known)
    return list(dict.fromkeys(names))


def export_figures(
    sources: Source | Iterable[Source],
    out: str | Path,
    formats: str | Iterable[str] = "pdf",
    widths: str | Iterable[str] = tuple(WIDTHS),
) -> list[Path]:
    """Several sources each get a folder inside `out`; runs and tables of takes also get one as a `panel`."""
    kinds, sizes = _chosen("format", formats, FORMATS), _chosen("width", widths, WIDTHS)
    listed = [sources] if isinstance(sources, Source) else list(sources)
    results: dict[str, Result] = {}
    pooled: list[str | Path | Run] = []
    for number, source in enumerate(listed):
        result = _result_of(source)
        if not isinstance(source, Result) and (result is None or "model" in result.summary):
            pooled.append(source)
        if result:
            path = source.path if isinstance(source, Run) else source
            name = "" if isinstance(path, Result) else re.sub(r"[^\w-]+", "-", Path(path).resolve().name)
            results[name if name not in (*results, "", "panel") else f"{name}{number + 1}"] = result
    if len(pooled) > 1 or (pooled and not results):
        methods = {
            result.summary.get("method", "default")
            for result in results.values()
            if "model" in result.summary
        }
        try:
            results["panel"] = panel.panel(
                pooled, methods.pop() if len(methods) == 1 else "default", bayes=False
            )
        except UserError as error:
            if not all(isinstance(source, Run) or Path(source, "study.json").exists() for source in pooled):
                raise
            note(f"No panel figures. {error}")
    files = {
        f"{folder}/{name}" if len(results) > 1 else name: content
        for folder, result in results.items()
        for name, content in _files(result, kinds, sizes)
    }
    if older := write_exports(Path(out), files, digest(as_json(x.summary) for x in results.values())):
        note(f"{out} also holds {len(older)} files from an export of other results, such as {older[0]}.")
    return [Path(out) / name for name in files]
