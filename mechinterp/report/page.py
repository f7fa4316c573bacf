"""report.html: one file that needs no network."""

import base64
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader

from mechinterp.report import figures, wording


class Section(NamedTuple):
    limit: str  # what the result does not prove
    figures: tuple[tuple[Callable, str, str], ...] = ()  # how to draw it, its table, its caption
    tables: tuple[str, ...] = ()


_SECTIONS = {
    "behavior": Section(
        "The count is the judge's. A judge that mishears one arm more than the other moves the gap; "
        "mechinterp audit measures that.",
        (
            (figures.exact_by_k, "behavior", "Exact rate by k, with 95% Wilson intervals."),
            (
                figures.count_by_k,
                "behavior",
                "The count heard against the count asked for (dashed).",
            ),
        ),
        ("gaps", "judges", "exclusions", "rules", "k_star", "horizon", "behavior", "outcomes"),
    ),
    "extension": Section("The horizon curve cannot describe over-counting or decline.", (), ("extension",)),
    "period": Section(
        "A longer period also means fewer copies of each word; only shuffling separates the two.",
        ((figures.period_ladder, "period", "Exact rate by period, with 95% Wilson intervals."),),
        ("period", "period_rules"),
    ),
    "shuffled": Section("Only period 4 can be interpreted; period 8 is a placebo.", (), ("shuffled",)),
    "punctuation": Section("Marks change the sound as well as the text.", (), ("punctuation",)),
    "decoding": Section("Each setting stands alone and is never pooled.", (), ("decoding",)),
    "likelihood": Section(
        "Likely is not natural: language models copy repeats cheaply.", (), ("likelihood",)
    ),
    "rank": Section(
        "One word said again is less varied whether or not the model counts it, so low rank need "
        "not cause miscounting.",
        (
            (
                figures.rank_by_k,
                "rank",
                "Mean over takes at the deep layers; the band holds the middle half.",
            ),
            (
                figures.gain_by_layer,
                "rank_layers",
                "Capacity gain at each layer, with 95% intervals.",
            ),
        ),
        ("rank_gain", "rank_layers"),
    ),
    "jacobian": Section(
        "q above 1 refutes one-step contraction. It does not show instability.",
        (
            (
                figures.q_cells,
                "jacobian",
                "The largest singular value from one repetition to the next.",
            ),
        ),
        ("jacobian",),
    ),
    "probe": Section(
        "A count that can be read from the states need not be one that the model uses.",
        (
            (
                figures.probe_map,
                "probe_sweep",
                "Reading log k from a window, or the running count from a copy.",
            ),
        ),
        ("probe",),
    ),
    "flatness": Section(
        "A correlation does not say whether flat attention causes errors or follows them.",
        ((figures.flatness_against_error, "flatness_takes", "One point a take, k ≥ 6."),),
        ("flatness", "flatness_heads"),
    ),
    "pointing": Section(
        "A head that follows the count need not control it.",
        (
            (
                figures.head_map,
                "pointing_heads",
                "How often each head points at the right copy in exact takes.",
            ),
        ),
        ("pointing_heads", "pointing_slips"),
    ),
    "patching": Section(
        "A null covers only the directions, layers and frames that were patched.",
        ((figures.patch_shifts, "patching", "The mean shift under each donor, with 95% intervals."),),
        ("patching", "patching_doses"),
    ),
}
_MAX_ROWS = 200


def _table(name: str, table: pd.DataFrame) -> dict[str, Any]:
    rows = [[wording.cell(value) for value in row] for row in table.head(_MAX_ROWS).itertuples(index=False)]
    shown = [i for i in range(table.shape[1]) if any(row[i] for row in rows)]
    return {
        "name": name,
        "columns": [table.columns[i].replace("_", " ") for i in shown],
        "rows": [[row[i] for i in shown] for row in rows],
        "more": len(table) - len(rows),
    }


def report_page(
    plan: Mapping[str, Any], summary: Mapping[str, Any], tables: Mapping[str, pd.DataFrame]
) -> tuple[str, dict[str, str]]:
    """The page, and each of its figures as SVG."""
    sections, drawn = [], {}
    for name, section in _SECTIONS.items():
        if name not in summary:
            continue
        shown = []
        for draw, source, caption in section.figures:
            if source in tables:
                svg = drawn[draw.__name__] = figures.as_svg(draw(tables[source]))
                shown.append({"data": base64.b64encode(svg.encode()).decode(), "caption": caption})
        sections.append(
            {
                "id": name,
                "title": wording.TITLES[name],
                "finding": wording.finding(name, summary[name]),
                "limit": section.limit,
                "figures": shown,
                "tables": [_table(table, tables[table]) for table in section.tables if table in tables],
            }
        )
    settings = plan["settings"]
    provenance = {
        "Checkpoint": f"{settings['model']} ({plan['model']['revision']})",
        "Run on": f"{plan['model']['device']}, {plan['model']['dtype']}",
        "Items and seeds": f"{len(plan['selected'])} items; seeds {', '.join(map(str, settings['seeds']))}",
        "Sampling": ", ".join(f"{k} {v}" for k, v in plan["sampling"].items() if v is not None),
        "Judge": settings["judge"] or "none: the model writes text",
        "Method": settings["method"],
        "Versions": ", ".join(f"{name} {version}" for name, version in plan["versions"].items()),
    }
    environment = Environment(loader=PackageLoader("mechinterp.report", "."), autoescape=True)
    page = environment.get_template("report.html").render(
        model=settings["name"],
        sections=sections,
        cautions=wording.cautions(summary),
        provenance=provenance,
    )
    return page, drawn
