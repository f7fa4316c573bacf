"""Several runs or tables together: the panel, and the regression gate."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from mechinterp.analysis import gate as gating
from mechinterp.analysis import panel as pooling
from mechinterp.analysis.panel_inside import panel_inside
from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import baseline as without_ablations
from mechinterp.analysis.selection import flagged
from mechinterp.errors import UserError, require_method
from mechinterp.study.audit import words_missed
from mechinterp.study.outside import score
from mechinterp.study.run import Run

Source: TypeAlias = str | Path | Run | pd.DataFrame


def _run_of(source: Source) -> Run | None:
    if isinstance(source, str | Path) and (Path(source) / "study.json").exists():
        return Run(source)
    return source if isinstance(source, Run) else None


def _table(source: Source, judge: str | None, stimuli: str | Path | None, method: str) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return source
    return score(source.path if isinstance(source, Run) else source, judge, stimuli, method)


def panel(
    sources: Iterable[Source],
    method: str = "default",
    bayes: bool = True,
    judge: str | None = None,
    stimuli: str | Path | None = None,
    audit: str | Path | None = None,
) -> Result:
    """Statistics across checkpoints, from run folders, tables of takes or folders of clips."""
    require_method(method)
    sources = [sources] if isinstance(sources, Source) else list(sources)
    deaf_to = words_missed(Path(audit)) if audit else set()
    runs = [run for run in map(_run_of, sources) if run]
    deaf_to.update(*(run.plan["deaf_to"] for run in runs))
    takes = pd.concat([_table(source, judge, stimuli, method) for source in sources], ignore_index=True)
    if len(twice := takes[takes.duplicated(["model", "condition", "item_id", "seed"])]):
        first = twice.iloc[0]
        raise UserError(
            f"Two sources hold {first.item_id}, seed {first.seed}, of the model {first.model!r}. "
            "Give each checkpoint its own name, in a model column or a study file's name."
        )
    if len(split := takes.groupby("model").architecture.nunique().loc[lambda n: n > 1]):
        raise UserError(f"The model {split.index[0]!r} is listed under several architectures.")
    result = pooling.panel(flagged(takes, deaf_to), method, bayes)
    analysed = {str(run.study.name): run.result for run in runs if run.summary}
    analysed = {
        name: x
        for name, x in analysed.items()
        if x.summary.keys() & {"rank", "probe", "jacobian", "flatness"}
    }
    if other := [name for name, x in analysed.items() if x.summary.get("method") != method]:
        result.add("inside", Result.missing(f"{other[0]} was not analysed by the {method} method"))
    elif analysed:
        inside = panel_inside(analysed, method)
        result = Result(result.tables | inside.tables, result.summary | inside.summary)
    return result


def gate(
    baseline: Source,
    candidate: Source,
    alpha: float = 0.05,
    judge: str | None = None,
    stimuli: str | Path | None = None,
) -> pd.DataFrame:
    """Exact rates paired by item. Counting got worse beyond noise if `worse` is true in any row."""
    if not 0 < alpha <= 0.5:
        raise UserError(f"alpha must be above 0 and at most 0.5, not {alpha}.")
    tables = [_table(source, judge, stimuli, "default") for source in (baseline, candidate)]
    tables = [plain if len(plain := without_ablations(table)) else table for table in tables]
    before, after = ({*table.judge[~table.degenerate]} - {""} for table in tables)
    if before and after and before != after:
        raise UserError(
            f"The baseline was judged by {min(before)} and the candidate by {min(after)}. Use one judge."
        )
    before, after = ({*table.counted_by[~table.degenerate]} for table in tables)
    if before and after and before != after:
        raise UserError(
            "One side was counted by sound and the other from transcripts. Give both the same way."
        )
    return gating.gate(tables[0], tables[1], alpha)


def write_panel(out: Path, result: Result, sources: Iterable[Source], method: str) -> Path:
    """The panel's tables and its report."""
    from mechinterp.study.reporting import provenance_of, published_for, write_results

    provenance, runs = {"Method": method}, []
    for source in sources:
        if run := _run_of(source):
            runs.append(run)
            provenance[str(run.study.name)] = ". ".join(f"{k}: {v}" for k, v in provenance_of(run).items())
        elif not isinstance(source, pd.DataFrame):
            provenance[str(source)] = "transcripts or clips from another system"
    return write_results(out, "Do these checkpoints lose count?", result, provenance, published_for(runs))
