"""Numbers in words, for the page and the terminal alike."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

# Columns in which published differences are smaller than the usual rounding.
_DECIMALS = {"wer": 2, "sim": 3, "utmos": 2, "real_time_factor": 4}


def is_missing(value: Any) -> bool:
    return value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value))


def cell(value: Any) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not isinstance(value, Real):
        return str(value)
    number = float(value)
    if number.is_integer():
        return f"{number:.0f}"
    return (
        f"{number:.1f}" if abs(number) >= 10 else f"{number:.2f}" if abs(number) >= 0.1 else f"{number:.2g}"
    )


def cells(table: pd.DataFrame) -> pd.DataFrame:
    """As people read them: rounded, on one line, and without the columns that are empty."""

    def written(column: pd.Series) -> pd.Series:
        decimals = _DECIMALS.get(str(column.name).removesuffix("_low").removesuffix("_high"))
        form = (
            cell if decimals is None else lambda value: "" if is_missing(value) else f"{value:.{decimals}f}"
        )
        return column.astype(object).map(lambda value: " ".join(form(value).split()))

    text = pd.DataFrame({name: written(table[name]) for name in table})
    return text.loc[:, (text != "").any()]


def estimate(values: Mapping[str, Any], name: str, unit: str = "") -> str:
    text = f"{cell(values[name])}{unit}"
    if is_missing(values.get("low")):
        return text
    return f"{text} [{cell(values['low'])}, {cell(values['high'])}]"


def headline(key: str, label: str) -> Callable[[Mapping[str, Any]], str]:
    """For a section's `detail`: one estimate of its summary, in brackets."""
    return lambda summary: "" if is_missing(summary.get(key)) else f" ({label}: {estimate(summary, key)})"
