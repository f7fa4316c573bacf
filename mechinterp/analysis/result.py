"""What every analysis returns."""

from dataclasses import dataclass, field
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
        self.tables |= {key: table for key, table in part.tables.items() if len(table)}
        self.summary[name] = part.summary
