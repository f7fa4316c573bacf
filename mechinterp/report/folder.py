"""A folder for results that belong to no one run: each table as CSV, summary.json and report.html."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.report.page import report_page
from mechinterp.report.sections import Section
from mechinterp.store.run_folder import RunFolder, as_json, read_json


def write_results(
    out: Path,
    title: str,
    result: Result,
    sections: Iterable[Section],
    provenance: Mapping[str, str],
    published: tuple[pd.DataFrame, str] | None = None,
) -> None:
    folder = RunFolder(out)
    listed = read_json(out / "summary.json").get("tables", ()) if (out / "summary.json").exists() else ()
    for name in set(listed) - result.tables.keys():
        folder.set_aside(folder.file(f"{name}.csv"))
    for name, table in result.tables.items():
        folder.write_table(name, table)
    folder.write_file("summary.json", as_json(result.summary | {"tables": list(result.tables)}).encode())
    about = {**provenance, "mechinterp": version("mechinterp")}
    page, _ = report_page(title, result, sections, about, published=published)
    folder.write_file(folder.report_path.name, page.encode())
