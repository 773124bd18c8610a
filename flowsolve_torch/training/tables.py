"""Reading a table of numbers from a CSV file.

pandas parses the file in the format that the options give. The rest of this module checks the
result, and raises where the file could mean something else.
"""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flowsolve.checks import one_of, whole_number

_DEFAULT_SEPARATORS = {".csv": ",", ".tsv": "tab", ".txt": "space"}
SUFFIXES = tuple(_DEFAULT_SEPARATORS)
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": r"\s+", " ": r"\s+"}

_CHUNK_CELLS = 2**16  # parsed at a time
_PREVIEW_CELLS = 2**14  # read as text, to check the header and the format
_MIN_CHUNK_ROWS = 500  # pandas has a cost for each column of a chunk
_MIN_ROWS_TO_COMPARE = 10  # with fewer, any first row may stand out by chance

_MISSING = {"na", "n/a", "n.a.", "nan", "null", "none", "missing"}
_INDEX_NAMES = ("", "Unnamed: 0")  # what pandas and R write above a data frame's index
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")  # 1.495 may be a thousand and more
# 84,63 or 1.495,20
_COMMA_DECIMAL = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d+)?")
_DIRTY_VALUE = re.compile(r"^\W{0,2}\d|^#\S|\s\d+[.,]\d+$")  # -5 kg, #DIV/0! or EUR 1.50


@dataclass(frozen=True)
class TableFormat:
    """How a table is written. Each field is an option of `flowsolve rectify`.

    Attributes:
        separator: One character, "tab", or "space" for any run of white space. By default the
            file's suffix decides, except that decimal commas make a .csv file's a semicolon.
        decimal: The decimal mark, "." or ",". By default a point, unless the file leaves doubt.
        thousands: The character that groups digits, if there is one.
        header: Whether the first row holds the columns' names. By default it does if it holds
            text and no number.
        skip_rows: The number of lines above the table, such as titles.
    """

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    header: bool | None = None
    skip_rows: int = 0


def read_table(path: Path, table_format: TableFormat | None = None) -> np.ndarray:
    """Return the numbers in a table as float64, with one row for each row of the file.

    The header, empty rows, columns without a name or a value, and a data frame's index are left
    out. Empty rows among the others give a warning.

    Raises:
        ValueError: If a cell is not a number, or the file can be read in two ways. The message
            names the line, or the option that decides.
    """
    try:
        return _TableReader(path, table_format or TableFormat()).read()
    except pd.errors.EmptyDataError:
        raise ValueError(f"cannot use {path}: it is empty") from None
    except ValueError as error:
        raise ValueError(f"cannot use {path}: {error}") from None


class _TableReader:
    """One file, with the options that it is read with."""

    def __init__(self, path: Path, given: TableFormat) -> None:
        self.path = path
        self.given = given
        self.skip_rows = whole_number("--skip-rows", given.skip_rows, 0)

        default_decimal = "," if given.thousands == "." else "."
        self.decimal = one_of("--decimal", given.decimal or default_decimal, (".", ","))
        if given.thousands and (len(given.thousands) > 1 or given.thousands == self.decimal):
            raise ValueError("--thousands must be one character, other than the decimal mark")

        self.separator = given.separator or _DEFAULT_SEPARATORS[path.suffix.lower()]
        if given.separator is None and self.separator == self.decimal:
            self.separator = ";"
        if len(self.separator) > 1 and self.separator not in _NAMED_SEPARATORS:
            raise ValueError("--separator must be one character, tab or space")

    def read(self) -> np.ndarray:
        """Return the table's numbers."""
        with self.path.open("rb") as file:
            if b"\0" in file.read(4096):  # as in UTF-16, which pandas would misread
                raise ValueError("it is not UTF-8 text; save it as CSV UTF-8")

        try:
            width = self._read_csv(nrows=1, dtype=str).shape[1]
            preview = self._preview(width)
            has_header = self._has_header(preview)
            body = preview.iloc[1:] if has_header else preview
            if body.empty:
                raise ValueError("it has only a header")
            self._check_decimal_mark(body, has_header)
            first_line = int(preview.index[0]) + 1 if has_header else self.skip_rows + 1
            values = self._read_numbers(width, first_line)
        except pd.errors.ParserError as error:
            raise self._format_error(str(error).strip()) from None

        names = list(preview.iloc[0]) if has_header else [""] * width
        return self._without_empty_parts(values, names, first_line)

    def _read_csv(self, **options: Any) -> Any:
        """Call pandas. Only an empty cell counts as missing, so that "NA" is reported as text."""
        options.setdefault("skiprows", self.skip_rows)
        return pd.read_csv(
            self.path,
            sep=_NAMED_SEPARATORS.get(self.separator, self.separator),
            decimal=self.decimal,
            thousands=self.given.thousands,
            header=None,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            encoding="utf-8-sig",
            encoding_errors="replace",  # only the numbers need to be legible
            low_memory=False,
            **options,
        )

    def _preview(self, width: int) -> Any:
        """Return the first rows that are not empty, as text, indexed by their line numbers."""
        rows = max(2 * _MIN_ROWS_TO_COMPARE, _PREVIEW_CELLS // width)
        cells = self._read_csv(names=range(width), nrows=rows, dtype=str, skip_blank_lines=False)
        cells = cells.fillna("").map(str.strip)
        cells.index = range(self.skip_rows + 1, self.skip_rows + 1 + len(cells))

        preview = cells[(cells != "").any(axis=1)]
        if preview.empty:
            raise self._format_error(f"its first {len(cells)} rows are empty")
        return preview

    def _to_numbers(self, cells: Any) -> np.ndarray:
        """Return an array of cells as floats, with NaN for each cell that is not a number."""
        text = pd.Series(np.ravel(cells), dtype=object).map(str).str.strip()
        if self.given.thousands:
            text = text.str.replace(self.given.thousands, "")
        if self.decimal == ",":
            text = text.str.translate(str.maketrans(",.", ".,"))  # a point is then invalid
        numbers = pd.to_numeric(text, errors="coerce")
        return np.array(numbers, float).reshape(np.shape(cells))

    def _has_header(self, preview: Any) -> bool:
        """Return whether the first row holds names, or raise if only the user can tell."""
        if self.given.header is not None:
            return self.given.header

        cells = list(preview.iloc[0])
        numbers = self._to_numbers(preview)
        is_number = ~np.isnan(numbers[0])
        if any(_is_name(cell) for cell in cells):
            if not is_number.any():
                return True
        elif not _looks_like_numbered_columns(numbers[:, is_number]):
            return False

        row = " | ".join(cells)
        raise ValueError(
            f"line {preview.index[0]} ({row:.60}) may be a header or a sample; pass --header yes "
            "or --header no. If its cells are split wrongly, pass --separator and --decimal"
        )

    def _check_decimal_mark(self, body: Any, has_header: bool) -> None:
        """Raise if the rows would also be numbers, but other ones, with a decimal comma."""
        if self.given.decimal or self.given.thousands:
            return
        is_comma_separated = self.separator == "," and body.shape[1] > 1

        if is_comma_separated and not has_header and self.given.separator is None:
            lines = [",".join(row).rstrip(",") for row in body.to_numpy()]
            with_comma = [line for line in lines if "," in line]
            if with_comma and all(_COMMA_DECIMAL.fullmatch(line) for line in with_comma):
                raise ValueError(
                    f"{with_comma[0]} may be two numbers, or one with a decimal comma; pass "
                    "--separator , for two columns, or --decimal , for one (with --thousands . if "
                    "its digits are grouped)"
                )

        if not is_comma_separated:
            with_point = [cell for cell in body.to_numpy().flat if "." in cell]
            if with_point and all(_GROUPED.fullmatch(cell) for cell in with_point):
                raise ValueError(
                    f"the point in {with_point[0]} may mark decimals or thousands; pass "
                    "--decimal . or --thousands ."
                )

    def _read_numbers(self, width: int, first_line: int) -> np.ndarray:
        """Return all rows from `first_line` on, with NaN for each empty cell."""
        # pandas cuts off a row that is too long if it begins a chunk. A spare column shows those.
        chunks = self._read_csv(
            names=range(width + 1),
            skiprows=first_line - 1,
            skip_blank_lines=False,
            chunksize=max(_MIN_CHUNK_ROWS, _CHUNK_CELLS // width),
        )
        blocks = []
        line = first_line
        with chunks:
            for chunk in chunks:
                block = self._chunk_to_numbers(chunk, line)
                too_long = np.flatnonzero(~np.isnan(block[:, width]))
                if len(too_long):
                    raise self._format_error(
                        f"line {line + too_long[0]} has more cells than the first row"
                    )
                blocks.append(block[:, :width])
                line += len(block)
        return np.concatenate(blocks)

    def _chunk_to_numbers(self, chunk: Any, first_line: int) -> np.ndarray:
        """Return a data frame as floats, or raise with the place of a cell that is no number."""
        for column in chunk.select_dtypes(exclude="number"):
            cells = chunk[column].astype(object).fillna("").map(str).str.strip().to_numpy()
            numbers = self._to_numbers(cells)
            invalid = np.flatnonzero(np.isnan(numbers) & (cells != ""))
            if len(invalid):
                row = invalid[0]
                raise self._format_error(
                    f"line {first_line + row}, column {column + 1} holds {cells[row]!r:.40}, "
                    "which is not a number"
                )
            chunk[column] = numbers
        return np.asarray(chunk.to_numpy(float))

    def _without_empty_parts(
        self, values: np.ndarray, names: list[str], first_line: int
    ) -> np.ndarray:
        """Remove empty rows, empty unnamed columns and an index. Raise for other empty cells."""
        is_filled = ~np.isnan(values)
        rows = np.flatnonzero(is_filled.any(axis=1))
        columns = np.flatnonzero(is_filled.any(axis=0) | (np.array(names) != ""))
        if len(columns) == 1:  # an empty row before the last value is then a missing value
            rows = np.arange(rows[-1] + 1)

        empty_cells = np.argwhere(~is_filled[np.ix_(rows, columns)])
        if len(empty_cells):
            row, column = empty_cells[0]
            raise self._format_error(
                f"line {first_line + rows[row]}, column {columns[column] + 1} is empty"
            )

        gaps = np.flatnonzero(np.diff(rows) > 1)
        if len(gaps):
            warnings.warn(
                f"{self.path} has empty rows between its samples, from line "
                f"{first_line + rows[gaps[0]] + 1} on; they are left out",
                stacklevel=1,
            )

        if _starts_with_index([names[column] for column in columns], values[rows, columns[0]]):
            columns = columns[1:]
        if values.shape == (len(rows), len(columns)):
            return np.ascontiguousarray(values)
        return values[np.ix_(rows, columns)]

    def _format_error(self, problem: str) -> ValueError:
        """Return the error for a problem that is either in the file or in the options."""
        return ValueError(
            f"{problem}. Correct the file, or describe its format: it was read with --separator "
            f"{self.separator!r} and --decimal {self.decimal!r}. Pass --thousands if digits are "
            "grouped, --header yes for a row of names, and --skip-rows for titles above the table"
        )


def _is_name(cell: str) -> bool:
    """Return whether a cell is a column's name, and not a value such as 5 kg, NaN or #DIV/0!."""
    has_letter = any(character.isalpha() for character in cell)
    return has_letter and not _DIRTY_VALUE.search(cell) and cell.lower() not in _MISSING


def _looks_like_numbered_columns(rows: np.ndarray) -> bool:
    """Return whether a first row of numbers may be a header, such as 0, 1, 2 or years.

    That is so if its numbers are distinct, and it has a trait that no other row has.
    """
    first = rows[0]
    others = rows[1:]
    if len(first) == 0 or len(others) == 0 or len(set(first)) < len(first):
        return False

    traits = []
    if len(first) >= 2:
        counts_from_zero = (rows == np.arange(len(first))).all(axis=1)
        traits.append(counts_from_zero)
    if len(others) >= _MIN_ROWS_TO_COMPARE:
        is_whole = (rows == rows.round()).all(axis=1)
        traits.append(is_whole)
        if len(first) >= 3:
            steps = np.diff(rows, axis=1)
            is_evenly_spaced = np.isclose(steps, steps[:, :1], atol=0).all(axis=1)
            traits.append(is_evenly_spaced)

        low = others.min(axis=0)
        high = others.max(axis=0)
        distance = np.maximum(low - rows, rows - high)
        is_far_from_others = (distance > high - low).all(axis=1)
        traits.append(is_far_from_others)
    return any(trait[0] and not trait[1:].any() for trait in traits)


def _starts_with_index(names: list[str], first_column: np.ndarray) -> bool:
    """Return whether the first column alone has no name, and holds row numbers."""
    is_only_unnamed = len(names) > 1 and names[0] in _INDEX_NAMES and all(names[1:])
    is_row_number = (first_column >= 0) & (first_column == first_column.round())
    return is_only_unnamed and bool(is_row_number.all())
