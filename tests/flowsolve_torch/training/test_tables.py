"""Tables as people save them give the right numbers, or an error that names the fix."""

import tracemalloc

import numpy as np
import pytest

from flowsolve.cli import main
from flowsolve_torch.training import tables
from flowsolve_torch.training.datasets import read_samples
from flowsolve_torch.training.tables import TableFormat

pytestmark = pytest.mark.filterwarnings("error")

TABLE = [[1.5, -2.0], [0.25, 3000.0], [7.0, 1e-3]]
BODY = "1.5,-2\n0.25,3000\n7,1e-3\n"
CLEAN = "a,b\n" + BODY
INDEXED = "0,1.5,-2\n1,0.25,3000\n2,7,1e-3\n"
RANDOM = np.random.default_rng(0)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", suffix=".csv", **options):
        path = (tmp_path / "table").with_suffix(suffix)
        path.write_bytes(text.encode(encoding))
        return read_samples(str(path), TableFormat(**options)).tolist()

    return read


def as_text(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        BODY,
        BODY.strip(),
        "\ufeff" + BODY.replace("\n", "\r\n"),
        "\ufeff" + CLEAN.replace("\n", "\r"),
        CLEAN + ",\n\n,\r\n",
        "\n,\n" + CLEAN,
        "\n\n" + BODY,
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        '"width, in cm","b\nc"\n"1.5","-2"\n"0.25","3000"\n"7","1e-3"',
        "K,NA\n" + BODY,
        "x1,2nd\n" + BODY,
        "# a,b\n" + BODY,
        ",a,b,\n,1.5,-2,\n,0.25,3000,\n,7,1e-3,\n",
        ",a,b\n" + INDEXED,
        "Unnamed: 0,a,b\n" + INDEXED,
    ],
)
def test_an_ordinary_table_needs_no_option(text, read):
    assert read(text) == TABLE


def test_the_suffix_sets_the_separator(read):
    assert read(CLEAN.replace(",", "\t"), suffix=".tsv") == TABLE
    assert read(CLEAN.replace(",", "   "), suffix=".txt") == TABLE


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (CLEAN.replace(",", "\t"), {"separator": "tab"}, TABLE),
        (CLEAN.replace(",", "   "), {"separator": "space"}, TABLE),
        (CLEAN.replace(",", ";"), {"separator": ";"}, TABLE),
        (CLEAN.replace(",", ";").replace(".", ","), {"decimal": ","}, TABLE),
        (BODY.replace(",", ";").replace(".", ","), {"decimal": ","}, TABLE),
        ("Results of run 2\n\n" + CLEAN, {"skip_rows": 1}, TABLE),
        ("Results,\nof run 2,\n" + CLEAN, {"skip_rows": 2}, TABLE),
        ("0,1\n" + BODY, {"header": True}, TABLE),
        ("0,1\n" + BODY, {"header": False}, [[0, 1], *TABLE]),
        (",0,1\n" + INDEXED, {"header": True}, TABLE),
        ("height,2020\n" + BODY, {"header": True}, TABLE),
        ("84,63\n12,5\n", {"decimal": ","}, [[84.63], [12.5]]),
        ("84,63\n12\n", {"decimal": ","}, [[84.63], [12]]),
        ("84,63\n12,5\n", {"separator": ","}, [[84, 63], [12, 5]]),
        ("984,63\n1.495,20\n", {"thousands": "."}, [[984.63], [1495.2]]),
        ("2.001.495,5\n1.495,25\n", {"thousands": "."}, [[2001495.5], [1495.25]]),
        ("1.495,20\n2.125,3\n", {"separator": ","}, [[1.495, 20], [2.125, 3]]),
        ("a\n1,5\n2,25\n", {"decimal": ","}, [[1.5], [2.25]]),
        ('a,b\n"1,5",3\n"2,5",4\n', {"separator": ",", "decimal": ","}, [[1.5, 3], [2.5, 4]]),
        ('"1,520.50"\n980.25\n12\n', {"thousands": ","}, [[1520.5], [980.25], [12]]),
        ('a,b\n"1,250",3\n"2,500",4\n', {"thousands": ","}, [[1250, 3], [2500, 4]]),
        ("a\n1.495\n980\n", {"thousands": "."}, [[1495], [980]]),
        ("a\n1.495\n980\n", {"decimal": "."}, [[1.495], [980]]),
        ("a;b\n1.495;2,5\n980;4\n", {"thousands": "."}, [[1495, 2.5], [980, 4]]),
    ],
)
def test_any_other_table_names_the_option_that_reads_it(text, options, expected, read):
    with pytest.raises(ValueError, match="--" + next(iter(options)).replace("_", "-")):
        read(text)
    assert read(text, **options) == expected


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ([0, 1, 2], RANDOM.integers(0, 99, (50, 3))),
        ([2019, 2021, 2022], RANDOM.integers(0, 99, (50, 3))),
        ([400, 410, 420], RANDOM.integers(0, 999, (50, 3))),
        ([400.5, 532.1], RANDOM.normal(size=(50, 2))),
        ([1, 2], RANDOM.normal(size=(50, 2))),
        ([0], RANDOM.normal(size=(50, 1))),
    ],
)
def test_a_header_of_numbers_is_not_taken_for_a_sample(header, rows, read):
    with pytest.raises(ValueError, match="--header yes"):
        read(as_text([header, *rows]))
    assert read(as_text([header, *rows]), header=True) == read(as_text(rows)) == rows.tolist()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("1.5", ""), {}, "line 2, column 1 is empty"),
        (CLEAN.replace("1.5", "NA"), {}, "line 2, column 1 holds 'NA'"),
        (BODY.replace("1.5", "NaN"), {}, "line 1, column 1 holds 'NaN'"),
        (CLEAN + "NaN,NaN\n", {}, "line 5, column 1 holds 'NaN'"),
        (CLEAN + "nan,nan\n", {}, "line 5, column 1 holds 'nan'"),
        *((f"{cell}\n1.5\n2\n", {}, "line 1") for cell in ["NaN", "#N/A", "#DIV/0!", "5 kg", "-"]),
        *((f"{cell}\n1.5\n2\n", {}, "line 1") for cell in ["", "about 1.5"]),
        ("a\n1.5\n\n2\n", {}, "line 3, column 1 is empty"),
        (CLEAN + "Total,9\n", {}, "line 5, column 1 holds 'Total'"),
        (CLEAN + "8\n", {}, "line 5, column 2 is empty"),
        (CLEAN + "1,2,3\n", {}, "line 5"),
        ("a,b\n" + INDEXED, {}, "line 2"),
        ("a\n" + INDEXED, {}, "line 2"),
        ("\na\n" + INDEXED, {}, "line 3"),
        ("a;b\n1.250;3\n980;4\n", {"separator": ";"}, "1.250 may mark decimals or thousands"),
        ("a;b\n1,5;3.5\n2,5;4\n", {"decimal": ","}, "line 2, column 2 holds '3.5'"),
        ("a;b\n1.495;3\n980;4\n", {"decimal": ","}, "line 2, column 1 holds '1.495'"),
        ("a,b\n5%,6%\n7%,8%\n", {}, "line 2, column 1 holds '5%'"),
        ("a,b,c\n1,,2\n3,,4\n", {}, "line 2, column 2 is empty"),
        ("\n", {}, "it is empty"),
        ("a,b\n", {}, "only a header"),
        (CLEAN, {"separator": "||"}, "--separator must be one character"),
    ],
)
def test_a_cell_that_is_no_number_is_named(text, options, message, read):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


@pytest.mark.parametrize("row", ["1.5,2,3", "1.5,2,3,4,5", "x,2", "1.5"])
def test_a_bad_row_is_found_wherever_the_chunks_end(row, read, monkeypatch):
    monkeypatch.setattr(tables, "_PREVIEW_CELLS", 1)
    monkeypatch.setattr(tables, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(tables, "_MIN_CHUNK_ROWS", 25)
    for line in (2, 25, 26, 27, 51):
        lines = ["0.5,1"] * 51
        lines[line - 1] = row
        with pytest.raises(ValueError, match=rf"line {line}\b"):
            read("\n".join(lines))


def test_empty_rows_between_samples_are_reported(read):
    with pytest.warns(UserWarning, match="empty rows .* line 3"):
        assert read(CLEAN.replace("\n0", "\n,\n\n0")) == TABLE


def test_only_the_numbers_need_to_be_utf_8(read):
    assert read("Größe in m\n1.5\n2\n", "cp1252") == [[1.5], [2]]
    with pytest.raises(ValueError, match="CSV UTF-8"):
        read(CLEAN, "utf-16")


def test_a_large_table_is_read_exactly_in_little_more_memory_than_its_numbers(tmp_path):
    values = RANDOM.normal(size=(40_000, 8))
    path = tmp_path / "table.csv"
    path.write_text(as_text(values.tolist()))

    tracemalloc.start()
    table = read_samples(str(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(table, values)
    assert peak < 3 * values.nbytes  # the chunks, the joined table, and some room


def test_the_command_passes_its_options_to_the_reader(tmp_path, capsys):
    path = tmp_path / "table.csv"
    path.write_text("Sales\n2019|2020\n1'250,5|2\n3|x\n")
    options = ["--separator=|", "--decimal=,", "--thousands='", "--header=yes", "--skip-rows=1"]
    assert main(["rectify", str(path), "-o", str(tmp_path / "out"), *options]) == 1
    assert "line 4, column 2 holds 'x'" in capsys.readouterr().err
    assert main(["rectify", "ring", "-o", str(tmp_path / "out"), "--header=no"]) == 1
    assert "are for a table" in capsys.readouterr().err
