"""A table of numbers from a CSV file, as spreadsheets and data frames save it."""

import csv
import io
import re
from collections import Counter
from pathlib import Path

import numpy as np

SUFFIXES = (".csv", ".tsv", ".txt")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may be a thousand and more
_Row = tuple[int, list[str]]
"""A line's number, and its cells."""


def read_table(path: Path) -> np.ndarray:
    """One sample a row. Titles, a header, empty rows and columns, and an index are left out."""
    text = path.read_text("utf-8-sig", errors="replace")  # only the numbers need to be legible
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8")
    try:
        return _numbers(*_split(text))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot use {path}: {error}") from None


def _split(text: str) -> tuple[list[_Row], str]:
    """The rows that hold anything, and the separator: one that most of the last lines have."""
    last = [line for line in text[-(2**20) :].splitlines() if re.search(r"\d", line)][-21:]
    common = (each for each in "\t;|, " if 2 * sum(each in line for line in last) > len(last))
    separator = next(common, "\t")
    if separator == " ":  # columns may be aligned, and NumPy puts "# " before its header
        text = re.sub(r"(?m)^#? +| +$", "", text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in rows if any(cells)], separator


def _numbers(rows: list[_Row], separator: str) -> np.ndarray:
    header, body = _below_header(rows)
    used = [header, *body] if header and sum(map(bool, header[1])) > 1 else body
    columns = sorted({index for _, cells in used for index, cell in enumerate(cells) if cell})
    if header and len(header[1]) <= columns[-1]:
        raise ValueError(
            f"line {header[0]} has fewer cells than the rows below it. Give every column a name; "
            "if commas mark decimals or thousands, save the numbers with a point and no grouping"
        )
    if header and _is_index(header[1], body, columns):
        del columns[0]
    has_decimal_commas = _has_decimal_commas(body, separator)
    table = np.empty((len(body), len(columns)))
    for row, (line, cells) in enumerate(body):
        for place, column in enumerate(columns):
            cell = cells[column] if column < len(cells) else ""
            if not _NUMBER.fullmatch(cell) or ("." if has_decimal_commas else ",") in cell:
                raise ValueError(
                    f"line {line}, column {column + 1} "
                    + (f"holds {cell!r:.40}" if cell else "is empty")
                    + ". Every cell below the header must be a plain number, with one kind of "
                    "decimal mark and no grouping or unit; fix it, or delete its row or column"
                )
            table[row, place] = float(cell.replace(",", "."))
    return table


def _below_header(rows: list[_Row]) -> tuple[_Row | None, list[_Row]]:
    """The body starts at the first row that holds a number and is not a title."""
    widths = Counter(sum(map(bool, cells)) for _, cells in rows[-100:])
    for start, (_, cells) in enumerate(rows):
        filled = list(filter(None, cells))
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in filled)
        if start == 0 and _counts_columns(cells, rows[1:]):
            continue
        if numbers == len(filled) or (numbers and len(filled) >= widths.most_common(1)[0][0]):
            return rows[start - 1] if start else None, rows[start:]
    if len(rows) < 2:
        raise ValueError("it is empty, or has only a header")
    raise ValueError(
        f"no row holds plain numbers; line {rows[-1][0]} is {rows[-1][1]!r:.80}. Save the numbers "
        "without grouping or units"
    )


def _counts_columns(cells: list[str], below: list[_Row]) -> bool:
    """Whether this is 0, 1, ..., the header of a data frame with no names, and not a sample."""
    names = list(filter(None, cells))
    counts = len(cells) > 1 and names == [str(number) for number in range(len(names))]
    return counts and all(row != cells for _, row in below)


def _is_index(names: list[str], body: list[_Row], columns: list[int]) -> bool:
    """Whether the first column alone has no name, and holds whole numbers: a row index."""
    is_named = names[columns[0]] not in ("", "Unnamed: 0")  # as pandas calls it on reading
    if len(columns) < 2 or is_named or not all(names[index] for index in columns[1:]):
        return False
    return all(cells[columns[0] :][:1] and cells[columns[0]].isdigit() for _, cells in body)


def _has_decimal_commas(body: list[_Row], separator: str) -> bool:
    """Refuses a table in which the only marks may as well group thousands."""
    marked = {
        mark: [(line, cell) for line, cells in body for cell in cells if mark in cell]
        for mark in ",."
    }
    mark = max(",.", key=lambda mark: len(marked[mark]))
    # A point may group thousands where semicolons separate, since there commas mark decimals.
    may_group = marked[mark] and (mark == "," or separator == ";")
    is_mixed = len(marked[mark]) < sum(sum(map(bool, cells)) for _, cells in body)
    if (
        may_group
        and (is_mixed or mark == ",")
        and all(_GROUPED.fullmatch(c) for _, c in marked[mark])
    ):
        line, cell = marked[mark][0]
        raise ValueError(
            f"line {line} holds {cell}, whose mark may be for decimals or for thousands; save the "
            "table with commas between cells, decimal points and no grouping"
        )
    return bool(marked[mark]) and mark == ","
