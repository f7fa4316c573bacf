"""Runs, tables and folders of clips as tables of takes that may be set side by side."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from mechinterp.errors import UserError
from mechinterp.judge.scoring import COLUMNS, scored_by
from mechinterp.method import Method
from mechinterp.runs.run import Run
from mechinterp.store.places import distinct_labels
from mechinterp.tools.score import score_files, unnamed_model

Source: TypeAlias = str | Path | Run | pd.DataFrame
_TEXTS = ("condition", "transcript", "heard", "judge", "variant", "maker_digest", "repair", "gave_up")
_OPTIONAL = {"unreached": False} | dict.fromkeys(_TEXTS, "")


def run_of(source: Source) -> Run | None:
    if isinstance(source, str | Path) and (Path(source) / "study.json").exists():
        return Run(source)
    return source if isinstance(source, Run) else None


def tables_of(
    sources: Sequence[Source], judge: str | None, stimuli: str | Path | None, method: Method
) -> list[pd.DataFrame]:
    """Files of one name in two folders are two checkpoints, and so are unlike runs of one name."""
    runs = [run_of(source) for source in sources]
    files = {
        at: str(unnamed_model(Path(source)))
        for at, source in enumerate(sources)
        if isinstance(source, str | Path) and not runs[at]
    }
    labels, tables = distinct_labels(files.values()), []
    for at, (source, run) in enumerate(zip(sources, runs, strict=True)):
        if run:
            table = run.scored(judge and run.judge_called(judge), method)
            tables.append(table.assign(model=name_among(run, runs)))
        elif isinstance(source, str | Path):
            tables.append(score_files(Path(source), labels[files[at]], judge, stimuli, method))
        else:
            tables.append(_given(source, method))
    return _named_apart(tables)


def _given(table: pd.DataFrame, method: Method) -> pd.DataFrame:
    """A table of takes keeps its counts. pandas reads its empty text cells as missing."""
    table = table.assign(**{name: table.get(name, empty) for name, empty in _OPTIONAL.items()})
    if missing := [name for name in COLUMNS if name not in table]:
        raise UserError(
            f"A DataFrame must be a table of takes, and this one has no {missing[0]} column. To count "
            "transcripts, save them as a CSV, and give its path."
        )
    return scored_by(table.assign(**{x: table[x].astype(object).fillna("") for x in _TEXTS}), method)


def _named_apart(tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Tables that were saved apart may give two checkpoints one label."""
    makers = pd.concat(table[["model", "maker_digest"]].drop_duplicates() for table in tables)
    shared = (
        makers[makers.maker_digest != ""].groupby("model").maker_digest.nunique().loc[lambda n: n > 1].index
    )

    def renamed(table: pd.DataFrame) -> pd.DataFrame:
        unclear, own = table.model.isin(shared), table.model + " (" + table.maker_digest + ")"
        return table.assign(model=table.model.mask(unclear & (table.maker_digest != ""), own))

    return list(map(renamed, tables)) if len(shared) else tables


def name_among(run: Run, runs: Iterable[Run | None]) -> str:
    namesakes = [other for other in runs if other and other.study.name == run.study.name]
    if all(other.maker == run.maker for other in namesakes):
        return str(run.study.name)
    folders = distinct_labels(str(other.path.resolve()) for other in namesakes)
    first = next(other for other in namesakes if other.maker == run.maker)
    return f"{run.study.name} ({folders[str(first.path.resolve())]})"


def require_alike(takes: pd.DataFrame, method: Method, one_judge_by: list[str]) -> None:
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
        if len(judged := rows[rows.judge != ""].drop_duplicates("judge")) > 1:
            first, second, *_ = judged.itertuples()
            raise UserError(
                f"Takes of {first.model} were judged by {first.judge}, and takes of {second.model} by "
                f"{second.judge}. Use one judge."
            )
    if not method.ordered_scan and len(ways := heard.groupby("counted_by").model.first()) > 1:
        raise UserError(
            f"Takes of {ways['sound']} were counted by sound, and takes of {ways['transcript']} from "
            "transcripts, which miscount more. Give all the same way."
            + " A panel can also use --method paper, which counts every transcript."
            * bool(one_judge_by)
        )
