"""How one finding is shown, on the page, in the terminal and in an export."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from mechinterp.analysis.result import Result

Summary = Mapping[str, Any]


class Plot(NamedTuple):
    draw: Callable[..., Any]  # from `figure`; its name is the figure's
    source: str  # the table without which there is no figure
    caption: str
    shaped: Callable[[pd.DataFrame, Result], pd.DataFrame] = lambda table, result: table

    @property
    def name(self) -> str:
        return self.draw.__name__


class Section(NamedTuple):
    name: str  # its key in a result's summary
    title: str
    limit: str  # what the result does not prove
    tables: tuple[str, ...] = ()
    plots: tuple[Plot, ...] = ()
    detail: Callable[[Summary], str] = lambda summary: ""  # the words that follow its verdict
    cautions: Mapping[str, str] = {}  # for each count or list in its summary, what was flagged or left out
    examples: str = ""  # a caption for the takes that its summary lists, by id, under "examples"

    def finding(self, summary: Summary) -> str:
        """The verdict, with its estimate or with the reason that there is none."""
        text = (
            summary["verdict"]
            + self.detail(summary)
            + (f"; {summary['reason']}" if summary.get("reason") else "")
        )
        return f"{text[0].upper()}{text[1:]}."

    def figures(self, result: Result) -> Iterator[tuple[Plot, pd.DataFrame]]:
        """Those that the result allows, each with the table behind it."""
        for plot in self.plots:
            if plot.source in result.tables and len(table := plot.shaped(result.tables[plot.source], result)):
                yield plot, table


def having(column: str) -> Callable[[pd.DataFrame, Result], pd.DataFrame]:
    return lambda table, _: table.dropna(subset=column)


def present(sections: Iterable[Section], result: Result) -> list[Section]:
    return [section for section in sections if section.name in result.summary]


def cautions(sections: Iterable[Section], result: Result) -> list[str]:
    """What was flagged or left out, so that nothing reaches an estimate unnoticed."""
    summary = result.summary
    flagged = {
        what: summary[x.name].get(key) for x in present(sections, result) for key, what in x.cautions.items()
    }
    flagged["Items left out as too long for the model"] = summary.get("past_limit")
    flagged["Takes with NaN or infinite states or logits"] = summary.get("not_finite")
    lines = [f"{what}: {len(x) if isinstance(x, list) else x}." for what, x in flagged.items() if x]
    if (
        "rules" in result.tables
        and "method" not in result.tables["rules"]
        and summary.get("method") == "default"
    ):
        lines.append(
            "These results are from release 0.2.1 or earlier, whose exclusions, rules and outcomes tables "
            "follow the paper's scoring. mechinterp analyze rewrites them by this run's."
        )
    return lines
