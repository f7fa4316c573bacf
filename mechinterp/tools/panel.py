"""Several runs or tables together: the panel, and the regression gate."""

from collections.abc import Iterable, Sequence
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
from mechinterp.judge.scoring import scored_by
from mechinterp.store.places import distinct_labels
from mechinterp.tools.audit import words_missed
from mechinterp.tools.score import score_files, unnamed_model
from mechinterp.run.run import Run

Source: TypeAlias = str | Path | Run | pd.DataFrame


def _run_of(source: Source) -> Run | None:
    if isinstance(source, str | Path) and (Path(source) / "study.json").exists():
        return Run(source)
    return source if isinstance(source, Run) else None


def _tables(
    sources: Sequence[Source], judge: str | None, stimuli: str | Path | None, method: str
) -> list[pd.DataFrame]:
    """Files of one name in two folders are two checkpoints, and so are unlike runs of one name."""
    runs = [_run_of(source) for source in sources]
    files = {
        at: str(unnamed_model(Path(source)))
        for at, source in enumerate(sources)
        if isinstance(source, str | Path) and not runs[at]
    }
    labels, tables = distinct_labels(files.values()), []
    for at, (source, run) in enumerate(zip(sources, runs, strict=True)):
        if run:
            table = run.scored(judge and run.judge_called(judge), method)
            tables.append(table.assign(model=_name_among(run, runs)))
        elif isinstance(source, str | Path):
            tables.append(score_files(Path(source), labels[files[at]], judge, stimuli, method))
        else:
            tables.append(scored_by(source, method))
    return tables


def _name_among(run: Run, runs: Iterable[Run | None]) -> str:
    namesakes = [other for other in runs if other and other.study.name == run.study.name]
    if all(other.maker == run.maker for other in namesakes):
        return str(run.study.name)
    folders = distinct_labels(str(other.path.resolve()) for other in namesakes)
    first = next(other for other in namesakes if other.maker == run.maker)
    return f"{run.study.name} ({folders[str(first.path.resolve())]})"


def _require_alike(takes: pd.DataFrame, method: str, one_judge_by: list[str]) -> None:
    """Refuse to pool or pair takes that answer different questions."""
    versions = takes.drop_duplicates(["item_id", "text", "units"])
    for item_id in versions.item_id[versions.item_id.duplicated()]:
        first, second, *_ = versions[versions.item_id == item_id].itertuples()
        raise UserError(
            f"The item {item_id} is {first.text[:80]!r} ({first.units}) for {first.model}, and "
            f"{second.text[:80]!r} ({second.units}) for {second.model}. Use the same stimuli throughout."
        )
    heard = takes[~takes.degenerate]
    for _, rows in heard.groupby(one_judge_by) if one_judge_by else [(None, heard)]:
        if len(judged := rows[rows.judge.fillna("") != ""].drop_duplicates("judge")) > 1:
            first, second, *_ = judged.itertuples()
            raise UserError(
                f"Takes of {first.model} were judged by {first.judge}, and takes of {second.model} by "
                f"{second.judge}. Use one judge."
            )
    if method != "paper" and len(ways := heard.groupby("counted_by").model.first()) > 1:
        raise UserError(
            f"Takes of {ways['sound']} were counted by sound, and takes of {ways['transcript']} from "
            "transcripts, which miscount more. Give all the same way."
            + " A panel can also use --method paper, which counts every transcript."
            * bool(one_judge_by)
        )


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
    takes = pd.concat(_tables(sources, judge, stimuli, method), ignore_index=True)
    if len(twice := takes[takes.duplicated(["model", "condition", "item_id", "seed"])]):
        first = twice.iloc[0]
        raise UserError(
            f"Two sources hold {first.item_id}, seed {first.seed}, of the model {first.model!r}. "
            "Give each checkpoint its own name, in a model column or a study file's name."
        )
    if len(split := takes.groupby("model").architecture.nunique().loc[lambda n: n > 1]):
        raise UserError(f"The model {split.index[0]!r} is listed under several architectures.")
    _require_alike(takes, method, ["model"])
    result = pooling.panel(flagged(takes, deaf_to), method, bayes)
    analysed = {_name_among(run, runs): run.result for run in runs if run.summary}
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
    tables = _tables([baseline, candidate], judge, stimuli, "default")
    tables = [plain if len(plain := without_ablations(table)) else table for table in tables]
    _require_alike(pd.concat(tables), "default", [])
    return gating.gate(tables[0], tables[1], alpha)


def write_panel(out: Path, result: Result, sources: Iterable[Source], method: str) -> Path:
    """The panel's tables and its report."""
    from mechinterp.run.stages.report import provenance_of, published_for, write_results

    provenance, runs = {"Method": method}, [run for run in map(_run_of, sources) if run]
    for run in runs:
        provenance[_name_among(run, runs)] = ". ".join(f"{k}: {v}" for k, v in provenance_of(run).items())
    files = (str(Path(x).absolute()) for x in sources if isinstance(x, str | Path) and not _run_of(x))
    provenance |= dict.fromkeys(distinct_labels(files).values(), "transcripts or clips from another system")
    return write_results(out, "Do these checkpoints lose count?", result, provenance, published_for(runs))
