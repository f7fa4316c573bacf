"""CSV as people and spreadsheets save it, and CSV that stays text when a spreadsheet opens it."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from mechinterp.errors import UserError
from mechinterp.store.listing import as_stored

if TYPE_CHECKING:
    import pandas as pd

MAX_FILE_BYTES = 256 * 2**20
_LINES_ABOVE_HEADER = 50
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_FLAGS = dict.fromkeys(("true", "yes", "y", "t", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "f", "0", ""), False
)
_NAMES = ("model", "architecture", "template", "take_id", "utterance")  # text, even if they look like numbers
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MB.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


class Row(dict[str, str]):
    """One line's cells by column name. A column that the file lacks reads as empty."""

    where = ""  # the file and line, for messages
    folder = Path()  # that paths in the file start from

    def __missing__(self, column: str) -> str:
        return ""

    def fault(self, message: str) -> UserError:
        return UserError(f"{self.where}: {message}")

    def number(self, column: str) -> float:
        """NaN if the cell is empty. A comma is a decimal mark: nothing here reaches thousands."""
        if self[column].lower() in _MISSING:
            return math.nan
        try:
            value = float(self[column].replace(",", "."))
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise self.fault(f"{column} must be a number from 0 up, not {self[column]!r}.")
        return value

    def integer(self, column: str, default: int) -> int:
        if not self[column]:
            return default
        if not (match := re.fullmatch(r"([+-]?[0-9]+)(?:[.,]00?)?", self[column])):
            raise self.fault(f"{column} must be a plain whole number, not {self[column]!r}.")
        return int(match[1])

    def file(self, column: str) -> Path:
        if not (
            path := as_stored(self.folder / Path(self[column].replace("\\", "/")).expanduser())
        ).is_file():
            raise self.fault(f"there is no {column} file {str(path)!r}.")
        return path

    def flag(self, column: str) -> bool:
        if self[column].lower() not in _FLAGS:
            raise self.fault(f"{column} must be true or false, not {self[column]!r}.")
        return _FLAGS[self[column].lower()]


def _column_name(cell: str, aliases: Mapping[str, str]) -> str:
    name = re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cell.strip())).lower()
    return aliases.get(name, name)


def _find_header(
    path: Path, text: str, required: Sequence[str], named: Callable[[str], str]
) -> tuple[int, str]:
    """The number of lines above the header, and the separator that it uses."""
    for above, line in enumerate(islice(io.StringIO(text), _LINES_ABOVE_HEADER)):
        for separator in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            if set(required) <= set(map(named, cells)):
                return above, separator
    raise UserError(f"{path} needs a header row with these columns: {', '.join(required)}.")


def _records(lines: Iterable[str], separator: str, one_line: bool) -> Iterator[tuple[int, list[str]]]:
    """Each record's last line, from 1, and its cells."""
    parsed = partial(csv.reader, delimiter=separator, skipinitialspace=True, strict=True)
    if not one_line:
        reader = parsed(lines)
        yield from ((reader.line_num, cells) for cells in reader)
        return
    for number, line in enumerate(lines, 1):
        try:
            yield number, next(parsed([line]))
        except csv.Error:
            if separator in ",;" and line.count('"') % 2:
                raise csv.Error("a quote is not closed; keep each text on one line") from None
            yield number, line.split(separator)  # the quotes are dialogue, not CSV's


def read_rows(
    path: Path, required: Sequence[str], aliases: Mapping[str, str] | None = None, one_line: bool = False
) -> Iterator[Row]:
    """Every cell stays text, "NA" included. Titles, empty rows and repeated headers are skipped.

    With `one_line`, each line is a row, as in lists of speech, whose quotes are often left unescaped.
    """
    text, named = read_text(path), partial(_column_name, aliases=aliases or {})
    above, separator = _find_header(path, text, required, named)
    records, line = _records(islice(io.StringIO(text), above, None), separator, one_line), 0
    try:
        header = [named(cell) for cell in next(records)[1]]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise UserError(f"{path} has two columns named {twice[0]!r}.")
        while not header[-1]:
            header.pop()
        for line, cells in records:
            cells = [_unescaped(cell.strip()) for cell in cells]
            row = Row(zip(header, cells, strict=False))
            row.where, row.folder = f"{path}, line {above + line}", path.parent
            if not any(cells) or all(named(row[name]) == name for name in required):
                continue
            if any(cells[len(header) :]):
                raise row.fault(f"more cells than columns. Quote any text that holds {separator!r}.")
            if absent := [name for name in required if name not in row]:
                raise row.fault(
                    f"the line ends before its {absent[0]}. An empty one still needs its {separator!r}."
                )
            yield row
    except csv.Error as error:
        raise UserError(f"{path}, line {above + max(line, 1) + 1}: broken CSV ({error}).") from error


def _escaped(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def rows_as_csv(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    lines: list[str] = []
    # Its own line end is \r\n, which makes it quote a cell that holds either.
    csv.writer(SimpleNamespace(write=lines.append)).writerows(map(_escaped, row) for row in (header, *rows))
    return "".join(f"{line[:-2]}\n" for line in lines)


def as_csv(table: "pd.DataFrame") -> str:
    cells = table.astype(object).where(table.notna(), "")
    return rows_as_csv(table.columns, cells.itertuples(index=False))


def read_result(path: Path) -> "pd.DataFrame":
    """A table that `as_csv` wrote."""
    import pandas as pd

    try:
        table = pd.read_csv(path, keep_default_na=False, na_values=[""], dtype=dict.fromkeys(_NAMES, str))
    except ValueError as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{path} is damaged ({cause}). Run the command that wrote it again.") from error
    for column in table.select_dtypes(exclude=["number", "bool"]):
        table[column] = table[column].map(lambda x: _unescaped(x) if isinstance(x, str) else x)
    return table
