"""Tables as HTML, LaTeX and Markdown, in which every cell stays text."""

import re

import pandas as pd

from mechinterp.report import wording

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "≥": r"$\geq$", "≤": r"$\leq$"}
)


def cells_of(table: pd.DataFrame) -> pd.DataFrame:
    return wording.cells(table).rename(columns=lambda name: str(name).replace("_", " "))


def _rows(cells: pd.DataFrame) -> list[list[str]]:
    return [list(cells.columns), *cells.to_numpy().tolist()]


def _numeric(table: pd.DataFrame, cells: pd.DataFrame) -> list[bool]:
    numbers = {str(name).replace("_", " ") for name in table.select_dtypes("number")}
    return [name in numbers for name in cells.columns]


def as_latex(table: pd.DataFrame) -> str:
    """A tabular for the booktabs package."""
    cells = cells_of(table)
    header, *rows = (" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in _rows(cells))
    alignment = "".join("r" if numeric else "l" for numeric in _numeric(table, cells))
    lines = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def as_markdown(table: pd.DataFrame) -> str:
    cells = cells_of(table)
    header, *rows = ([re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", cell) for cell in row] for row in _rows(cells))
    rule = ["---:" if numeric else "---" for numeric in _numeric(table, cells)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def as_html(table: pd.DataFrame) -> str:
    return cells_of(table).to_html(index=False, border=0, justify="left")
