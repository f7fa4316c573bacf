"""`panel`: statistics across checkpoints."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mechinterp.analysis import panel as pooling
from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import flagged
from mechinterp.errors import UserError
from mechinterp.experiments.behavior import COUNT_PLOTS, COUNT_TABLES, UNPAIRED
from mechinterp.method import Method, method_of
from mechinterp.report.sections import Plot, Section, having
from mechinterp.report.style import GUIDE, Axes, figure, one_row_each, other_style, plain
from mechinterp.report.terminal import result_text
from mechinterp.report.wording import cell, estimate
from mechinterp.runs.experiment import experiments, sections
from mechinterp.runs.run import Run
from mechinterp.runs.selection import words_missed
from mechinterp.store.places import distinct_labels
from mechinterp.tools.sources import Source, name_among, require_alike, run_of, tables_of

_GAP_LABEL = "Gap (points)"
_PRINTED = (
    "checkpoints",
    "gaps",
    "intervals",
    "hierarchical",
    "specification_summary",
    "exclusions",
    "inside",
)


def _pooled(analysed: Sequence[tuple[str, Result]], method: Method) -> Result:
    """Each experiment's own pooling, of the runs that have it. Their tables named `inside` become one."""
    pools = {name: experiment.pool for name, experiment in experiments().items() if experiment.pool}
    runs = [(name, x) for name, x in analysed if pools.keys() & x.summary["made_from"].keys()]
    pooled, tables = Result(), []
    if other := [name for name, x in runs if x.summary.get("method") != method.name]:
        pooled.add("inside", Result.missing(f"{other[0]} was not analysed by the {method.name} method"))
        return pooled
    for name, pool in pools.items():
        having = [(label, x) for label, x in runs if name in x.summary["made_from"]]
        if twice := [label for label, n in Counter(label for label, _ in having).items() if n > 1]:
            pooled.add(name, Result.missing(f"two runs of {twice[0]} have it. Put their seeds in one run"))
        elif having:
            pooled.add(name, part := pool(dict(having), method))
            tables += [part.tables["inside"]] if "inside" in part.tables else []
    if tables:
        pooled.tables["inside"] = reduce(partial(pd.merge, how="outer", on="model"), tables)
    return pooled


def panel(
    sources: Iterable[Source],
    method: str | Method = "default",
    bayes: bool = True,
    judge: str | None = None,
    stimuli: str | Path | None = None,
    audit: str | Path | None = None,
) -> Result:
    """Statistics across checkpoints, from run folders, tables of takes or folders of clips."""
    method = method_of(method)
    sources = [sources] if isinstance(sources, Source) else list(sources)
    if not sources:
        raise UserError("A panel needs at least one run, table of takes or folder of clips.")
    deaf_to = words_missed(Path(audit)) if audit else set()
    sources = [run_of(source) or source for source in sources]  # so that each run is read once
    runs = [source for source in sources if isinstance(source, Run)]
    deaf_to.update(*(run.plan.deaf_to for run in runs))
    takes = pd.concat(tables_of(sources, judge, stimuli, method), ignore_index=True)
    if len(twice := takes[takes.duplicated(["model", "condition", "item_id", "seed"])]):
        first = twice.iloc[0]
        raise UserError(
            f"Two sources hold {first.item_id}, seed {first.seed}, of the model {first.model!r}. "
            "Give each checkpoint its own name, in a model column or a study file's name."
        )
    if len(split := takes.groupby("model").architecture.nunique().loc[lambda n: n > 1]):
        raise UserError(f"The model {split.index[0]!r} is listed under several architectures.")
    require_alike(takes, method, ["model"])
    analysed = [(name_among(run, runs), result) for run in runs if (result := run.result).summary]
    return pooling.panel(flagged(takes, deaf_to), method, bayes) | _pooled(analysed, method)


def panel_text(result: Result) -> str:
    return result_text(result, [*SECTIONS, *sections()], _PRINTED)


def write_panel(out: Path, result: Result, sources: Iterable[Source], method: str) -> None:
    """The panel's tables and its report."""
    from mechinterp.report.folder import write_results
    from mechinterp.runs.stages.report import provenance_of, published_for

    provenance, runs = {"Method": method}, {run: run.result for run in map(run_of, sources) if run}
    for run, own in runs.items():
        provenance[name_among(run, runs)] = ". ".join(f"{k}: {v}" for k, v in provenance_of(run, own).items())
    files = (str(Path(x).absolute()) for x in sources if isinstance(x, str | Path) and not run_of(x))
    provenance |= dict.fromkeys(distinct_labels(files).values(), "transcripts or clips from another system")
    title = "Do these checkpoints lose count?"
    write_results(out, title, result, [*SECTIONS, *sections()], provenance, published_for(runs))


@figure
def forest(gaps: pd.DataFrame, ax: Axes) -> None:
    """From a panel's `checkpoints` or `intervals`, or the two stacked."""
    gaps = (
        gaps.reindex(columns=["model", "construction", "gap", "low", "high"])
        .dropna(subset="gap")
        .reset_index(drop=True)
    )
    for number, (column, name) in enumerate(
        {"model": "one checkpoint", "construction": "all checkpoints"}.items()
    ):
        if len(rows := gaps[gaps[column].notna()]):
            style = other_style(number)
            ax.plot(rows.gap, rows.index, linestyle="", label=name, **style)
            ax.hlines(rows.index, rows.low, rows.high, color=style["color"])
    ax.axvline(0, **GUIDE)
    one_row_each(ax, [plain(name) for name in gaps.model.astype(object).fillna(gaps.construction)])
    ax.set_xlabel(_GAP_LABEL)


@figure
def specification_curve(specifications: pd.DataFrame, ax: Axes) -> None:
    """From a panel's `specifications`."""
    for number, (outcome, rows) in enumerate(specifications.dropna(subset="gap").groupby("outcome")):
        style = other_style(number)
        ax.plot(
            np.arange(len(rows)) + 1,
            np.sort(rows.gap),
            linestyle="",
            markersize=1.8,
            label=f"in {outcome}",
            **style,
        )
    ax.axhline(0, **GUIDE)
    ax.set(xlabel="Specifications, in order of gap", ylabel=_GAP_LABEL)


def _in_words(summary: Mapping[str, Any]) -> str:
    if not (widest := summary.get("widest_interval")):
        return ""
    return (
        f". Checkpoints: {summary['checkpoints']}. Architectures: {summary['architectures']}. The gap is "
        f"{estimate(widest, 'gap', ' points')} by the widest interval ({widest['construction']}); the mean "
        f"checkpoint gap is {estimate(summary['checkpoint_mean'], 'gap')}, sign test p = "
        f"{cell(summary['sign_test_p'])}"
    )


_FOREST = Plot(
    forest,
    "checkpoints",
    "Each checkpoint's gap, then the pooled gap under each way of making a 95% interval.",
    lambda table, result: pd.concat([table, result.tables["intervals"]], ignore_index=True),
)
_CURVE = Plot(
    specification_curve,
    "specifications",
    "The gap under every combination of analysis choices.",
    having("gap"),
)
SECTIONS = (
    Section(
        "panel",
        "Panel",
        "Checkpoints of one architecture are not independent evidence, and a few architectures say little "
        "about the next.",
        ("checkpoints", "intervals", "gaps", "specification_summary", *COUNT_TABLES),
        (_FOREST, _CURVE, *COUNT_PLOTS),
        _in_words,
        UNPAIRED,
    ),
    Section(
        "hierarchical",
        "Hierarchical model",
        "With few architectures, the prior shapes the answer for an unseen one.",
        ("hierarchical",),
    ),
    Section("inside", "States across checkpoints", "Results of different methods cannot be pooled."),
)
