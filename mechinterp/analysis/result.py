"""What every analysis returns."""

from dataclasses import dataclass, field
from html import escape
from typing import Any

import pandas as pd


@dataclass
class Result:
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)  # headline values, and a `verdict`

    @classmethod
    def missing(cls, reason: str) -> "Result":
        return cls(summary={"verdict": "not estimated", "reason": reason})

    def add(self, name: str, part: "Result") -> None:
        """A part with a verdict becomes the section `name`. Any other already has sections."""
        self.tables |= {key: table for key, table in part.tables.items() if len(table)}
        self.summary |= {name: part.summary} if "verdict" in part.summary else part.summary

    def __or__(self, other: "Result") -> "Result":
        return Result(self.tables | other.tables, self.summary | other.summary)

    def _repr_html_(self) -> str:
        parts = {"": self.summary} if "verdict" in self.summary else self.summary
        verdicts = {
            name: part["verdict"]
            for name, part in parts.items()
            if isinstance(part, dict) and "verdict" in part
        }
        lines = [f"<p><b>{escape(name)}</b> {escape(verdict)}</p>" for name, verdict in verdicts.items()]
        lines += [
            f"<details{' open' * (not number)}><summary>{escape(name)}</summary>"
            f"{table.to_html(index=False, max_rows=30, na_rep='', float_format='{:.3g}'.format)}</details>"
            for number, (name, table) in enumerate(self.tables.items())
        ]
        return "".join(lines) or "<p>No results yet.</p>"
