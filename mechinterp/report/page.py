"""report.html, for a run, a panel, an audit or flow models. It needs no network."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader

from mechinterp.analysis.result import Result
from mechinterp.report.markup import as_html
from mechinterp.report.sections import Section, cautions, present
from mechinterp.report.style import as_image

_MAX_ROWS, _MAX_OPEN_ROWS = 200, 24


def _tables(result: Result, names: Sequence[str]) -> list[dict[str, Any]]:
    tables = {name: result.tables[name] for name in names if name in result.tables}
    return [
        {
            "name": name,
            "html": as_html(table[sorted(table, key=lambda column: column == "reason")].head(_MAX_ROWS)),
            "more": max(len(table) - _MAX_ROWS, 0),
            "open": name == "exclusions" or (not number and len(table) <= _MAX_OPEN_ROWS),
        }
        for number, (name, table) in enumerate(tables.items())
    ]


def report_page(
    title: str,
    result: Result,
    sections: Iterable[Section],
    provenance: Mapping[str, str],
    missing: Sequence[str] = (),
    published: tuple[pd.DataFrame, str] | None = None,
    takes: Sequence[Mapping[str, Any]] = (),
) -> tuple[str, dict[str, bytes]]:
    """The page, and each of its figures as SVG. `published` is a table and its credit."""
    sections, shown, drawn = present(sections, result), [], {}
    for section in sections:
        figures = []
        for plot, table in section.figures(result):
            drawn[plot.name] = as_image(plot.draw(table).figure, "svg")
            figures.append({"data": base64.b64encode(drawn[plot.name]).decode(), "caption": plot.caption})
        shown.append(
            {
                "id": section.name,
                "title": section.title,
                "finding": section.finding(result.summary[section.name]),
                "limit": section.limit,
                "figures": figures,
                "caption": section.examples,
                "examples": result.summary[section.name].get("examples", [])
                if takes and section.examples
                else [],
                "tables": _tables(result, section.tables),
            }
        )
    environment = Environment(loader=PackageLoader("mechinterp.report", "templates"), autoescape=True)
    page = environment.get_template("report.html").render(
        title=title,
        sections=shown,
        about_counting=bool(result.summary.keys() & {"behavior", "panel"}),
        cautions=cautions(sections, result),
        missing=missing,
        published=published and len(published[0]) and {"html": as_html(published[0]), "credit": published[1]},
        takes=takes,
        provenance=provenance,
    )
    return page, drawn
