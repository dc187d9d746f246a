import datetime as dt
import gzip
import io
import os
import threading

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading.labels import read_labels

from dither._reading import _limits
from dither._reading._columns import read_dates, read_numbers
from dither._reading._conventions import ReadOptions
from dither._reading._encoder import Encoder
from dither._reading._files._table import read_table
from dither._reading._names import find_column
from dither.errors import DitherError, FileError, InputError

CLEAN = "id,city,price,day\n007,Zürich,1234.5,2024-01-31\n008,Nîmes,-2.25,2024-02-01\n009,Nîmes,,2024-03-04\n"
GERMAN = (
    "id;city;price;day\n007;Zürich;1.234,5;31.01.2024\n008;Nîmes;-2,25;01.02.2024\n009;Nîmes;;04.03.2024\n"
)
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, **options)

    return read


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def cells(frame):
    return frame.fillna("").to_numpy().tolist()


def assert_is_the_clean_table(frame):
    assert list(frame.columns) == ["id", "city", "price", "day"]
    assert frame["id"].tolist() == ["007", "008", "009"]
    assert read_labels(frame["city"]).tolist() == ["Zürich", "Nîmes", "Nîmes"]
    np.testing.assert_array_equal(read_numbers(frame["price"]), [1234.5, -2.25, np.nan])
    assert read_dates(frame["day"]).astype("M8[D]").astype(str).tolist() == [
        "2024-01-31",
        "2024-02-01",
        "2024-03-04",
    ]


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "german": GERMAN,
    "runs of spaces": CLEAN.replace(",,", ",NA,").replace(",", "   ").replace("\n", " \n "),
    "spaces and decimal commas": GERMAN.replace(";;", ";NA;").replace(";", " "),
    "json lines": pd.read_csv(io.StringIO(CLEAN), dtype={"id": str}).to_json(orient="records", lines=True),
    "note in two cells": f"{CLEAN}Source:,the ledger,,\n",
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": CLEAN.replace(",1234.5", ', "1,234.5"'),
    "declared delimiter": f"sep=;\n{GERMAN}",
    "title": f"Sales, by city\n\n{CLEAN}",
    "padded title": f"Sales;;;\n;;;\n{GERMAN}",
    "export details": f"Exported,2024-05-01,by,Ann\nRows,3\n\n{CLEAN}",
    "comments": f"# one, two, three, four, five\n{CLEAN}",
    "group names": f"who,who,what,what\n{CLEAN}",
    "units": f"{HEADER}\n,,EUR,\n{BODY}",
    "empty rows": f"\n{HEADER}\n,,,\n  \n{BODY},,,\n\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "delimiter after each row": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "total": f"{CLEAN}Total,,1232.25,\n",
    "total and footnote": f"{CLEAN}Total,,1232.25,\n\nSource: the ledger\n",
    "end-of-file mark": f"{CLEAN}\x1a",
    "code fence": f"```csv\n{CLEAN}```\n",
    "gzip": gzip.compress(CLEAN.encode()),
    **{
        code: CLEAN.encode(code)
        for code in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_table(read, form):
    assert_is_the_clean_table(read(SAVED[form]).frame)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", ["Москва", "Нижний Новгород", "Екатеринбург", "Ростов на Дону"]),
        ("cp1250", ["Wrocław", "Białystok", "Częstochowa", "Świnoujście"]),
        ("cp1250", ["Přerov", "Děčín", "Kroměříž", "Třebíč"]),
        ("cp1254", ["Eskişehir", "Diyarbakır", "Tekirdağ", "İzmir"]),
        ("cp932", ["東京都の中央区", "大阪のさくら通り", "ながの県", "北海道のまち"]),
    ],
)
def test_other_legacy_encodings(read, encoding, words):
    text = "city,y\n" + "".join(f"{word},1\n" for word in words)
    assert read(text.encode(encoding)).frame["city"].tolist() == words


def test_notes_say_what_was_done(read):
    assert read(("Sales;;;;\n" + GERMAN.replace("\n", ";\n") + ";;;;\n").encode("cp1252")).notes == [
        "Read as Windows-1252 text separated by semicolons, with decimal commas.",
        "The encoding is a guess. If 'Zürich' looks wrong, give --encoding.",
        "Skipped 1 line above the header, starting with 'Sales'.",
        "Skipped 1 empty column.",
        "Skipped 1 empty row.",
    ]


def test_the_index_holds_lines_of_the_file(read):
    frame = read('Title\n\na,b,c\n1,"two\nlines",3\n\n4,x,6\n7,y,oops\n').frame
    assert (frame.index.name, frame.index.tolist()) == ("line", [4, 7, 8])
    with pytest.raises(InputError, match="Column 'c' has 'oops' on line 8"):
        read_numbers(frame["c"])


def test_many_batches_keep_their_order(read, monkeypatch):
    monkeypatch.setattr("dither._reading._files._layout._CELLS_IN_A_BATCH", 1)
    frame = read("a,b\n" + "".join(f"{row},{-row}\n" for row in range(16_250))).frame
    np.testing.assert_array_equal(read_numbers(frame["b"]), -np.arange(16_250))
    np.testing.assert_array_equal(frame.index, np.arange(2, 16_252))


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [
        ("x\n1\n\n3\n\n\n", ["x"], [["1"], [""], ["3"]]),
        ('x\n1\n""\n', ["x"], [["1"], [""]]),
        ("x\n1,5\n2\n3,25\n", ["x"], [["1,5"], ["2"], ["3,25"]]),
        ("Weights\n\nx\n1\n2\n", ["x"], [["1"], ["2"]]),
        ("x\nred\nblue, light\ngreen\nred\n", ["x"], [["red"], ["blue, light"], ["green"], ["red"]]),
        ("a,b\nNA,NA\n1,2\nNA,NA\n", ["a", "b"], [["NA", "NA"], ["1", "2"], ["NA", "NA"]]),
        ("id,x,y\nA,1,2\nB,,\n", ["id", "x", "y"], [["A", "1", "2"], ["B", "", ""]]),
        ("a,b\n1,\n", ["a", "b"], [["1", ""]]),
        (",a\n0,1.5\n1,2.5\n", ["column 1", "a"], [["0", "1.5"], ["1", "2.5"]]),
        ("a,a,a (2)\n1,2,3\n", ["a", "a (3)", "a (2)"], [["1", "2", "3"]]),
        ("0,1,2\n5,3,9\n", ["0", "1", "2"], [["5", "3", "9"]]),
        ("land,2019,2020\nPeru,3,4\n", ["land", "2019", "2020"], [["Peru", "3", "4"]]),
        ("a;b\n1,5;2,5\n", ["a", "b"], [["1,5", "2,5"]]),
        ("a,b\nx;y,1\nz;w,2\n", ["a", "b"], [["x;y", "1"], ["z;w", "2"]]),
        ('a,b\n5" nail,1\n', ["a", "b"], [['5" nail', "1"]]),
        ("a,b\nx,y\n\nz,w\n", ["a", "b"], [["x", "y"], ["z", "w"]]),
        (",a\nr,x\n\ns,u\nt,u\n", ["column 1", "a"], [["r", "x"], ["s", "u"], ["t", "u"]]),
        ("a,,,b\n1,2,3,4\n", ["a", "column 2", "column 3", "b"], [["1", "2", "3", "4"]]),
        ("c,y\nred,1\n\nred,\n", ["c", "y"], [["red", "1"], ["red", ""]]),
        ("a,b\nnan,inf\n1,2\n", ["a", "b"], [["nan", "inf"], ["1", "2"]]),
        ("# rooms,b\n1,2\n", ["# rooms", "b"], [["1", "2"]]),
        ("r,x\nGood,1\nPoor,2\nAverage,2\n", ["r", "x"], [["Good", "1"], ["Poor", "2"], ["Average", "2"]]),
        ('"x"\n"a" 5\n"b" 7\n"c" 6\n', ["column 1", "x"], [["a", "5"], ["b", "7"], ["c", "6"]]),
        ('{"a": {"b": "x"}}\n\n{"c": "y"}\n', ["a.b", "c"], [["x", ""], ["", "y"]]),
        ("full name\nAnn Lee\nBo Ek\n", ["full name"], [["Ann Lee"], ["Bo Ek"]]),
        ("net weight\n7 kg\n8 kg\n", ["net weight"], [["7 kg"], ["8 kg"]]),
        ("sold at\n2024-01-31 10:00\n", ["sold at"], [["2024-01-31 10:00"]]),
        ("sold at,n\n2024-01-31 10:00,1\n", ["sold at", "n"], [["2024-01-31 10:00", "1"]]),
        ('x pet\n1.5 cat\n2.5 "sea lion"\n', ["x", "pet"], [["1.5", "cat"], ["2.5", "sea lion"]]),
        ("id,x\nA,1\nB,\n* estimated,\n", ["id", "x"], [["A", "1"], ["B", ""]]),
        ("id,x\nA,1\nB,2\nAll figures were rounded to one digit,\n", ["id", "x"], [["A", "1"], ["B", "2"]]),
        ('"net\nweight", b \n1,2\n', ["net weight", "b"], [["1", "2"]]),
    ],
)
def test_small_and_odd_tables_keep_every_row(read, text, columns, rows):
    frame = read(text).frame
    assert (list(frame.columns), cells(frame)) == (columns, rows)


def test_expected_names_find_a_header_that_nothing_else_shows(read):
    frame = read("made by,Ann\ncolour,size\nred,small\n", expected=["Size", "colour"]).frame
    assert cells(frame) == [["red", "small"]]


def test_short_rows_are_padded_and_reported(read):
    table = read("a,b,c\n1,2,3\n4,5\n6,7,8\n")
    assert cells(table.frame)[1] == ["4", "5", ""]
    assert "the first on line 3" in table.notes[-1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\ufeff\u200b\n", "is empty"),
        (" \n,,\n", "is empty"),
        ('{"a": {}}\n', "is empty"),
        ("a,b\n", r"no rows below its header \('a', 'b'\)"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "no header: line 1 holds values such as '5.1'"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "Line 3 of .* has 3 cells but the header has 2"),
        ('a,b\n1,2\n3,"x\n4,y\n', "quote .* on line 3 that is not closed"),
        ('a,b,c\n1,2,"x\n4,5,y\n6,7,"z"\n', "quote .* on line 2 that is not closed"),
        ('a,b\n1,"' + "x,y\n" * 40_000, "on line 2. Look there for a quote"),
        (np.random.default_rng(0).bytes(3000), "not a table"),
        (bytes(3000), "not a table"),
        ('[{"a": 1}]', "holds JSON"),
        ('{\n "a": [1, 2]\n}\n', "holds JSON"),
        ('{"a": 1}\n\n{"a": 2}\n{"a": \n', "Line 4 of .* is not one whole JSON object"),
        ("a b c\n1 2 3\n4   6\n7 8 9\n1 2 3\n", "Line 3 of .* spaces do not show which are empty"),
        ("<!DOCTYPE html><p>Sign in</p>", "holds markup"),
        (b"PK\x03\x04 cut short", "as a workbook"),
        (b"PAR1 cut short", "as Parquet"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:30], "Cannot read"),
        ((20).to_bytes(8, "little") + b'{"__metadata__":{}}', "a saved model, not a table"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_not_a_table_is_refused_with_the_cause(read, content, message):
    with pytest.raises(FileError, match=message):
        read(content)


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(FileError, match="There is no file at"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(FileError, match="Cannot read"):
        read_table(tmp_path)


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MOST_ROWS", "3 rows"), ("MOST_COLUMNS", "4 columns"), ("MOST_CELLS", "cells"), ("MOST_BYTES", "GB")],
)
def test_limits(read, monkeypatch, limit, message):
    monkeypatch.setattr(_limits, limit, 2)
    with pytest.raises(InputError, match=message):
        read(CLEAN)


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(GERMAN.encode("utf-16"))))
    assert_is_the_clean_table(read_table("-").frame)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[CLEAN.encode()], daemon=True).start()
    assert_is_the_clean_table(read_table(pipe).frame)


def test_a_workbook(read):
    rows = [
        ["Sales"],
        [],
        [None, "id", "city", "price", "day"],
        [None, "007", "Zürich", 1234.5, dt.date(2024, 1, 31)],
        [None, "008", "Nîmes", "-2,25", dt.datetime(2024, 2, 1)],
        [None, "009", "Nîmes", "#N/A", "2024-03-04"],
    ]
    table = read(workbook(notes=[["See the next sheet"]], sales=rows))
    assert_is_the_clean_table(table.frame)
    assert (table.frame.index.name, table.frame.index.tolist()) == ("row", [4, 5, 6])
    assert table.notes[0] == "Read the sheet 'sales', not 'notes'. To read another, give --sheet."


def test_typed_numbers_keep_their_value_beside_text_with_decimal_commas(read):
    frame = read(workbook(data=[["typed", "text", "large", "label"], [1.234, "2,5", "1.234", 1]])).frame
    assert [read_numbers(frame[name])[0] for name in ("typed", "text", "large")] == [1.234, 2.5, 1234]
    assert frame["label"].tolist() == ["1"]


def test_typed_numbers_with_three_decimals_are_never_thousands(read):
    numbers = [100, 200, 300, *(1.125 + step for step in range(12))]
    frame = read(workbook(data=[["w"], *([number] for number in numbers)])).frame
    assert read_numbers(frame["w"]).tolist() == numbers


def test_the_sheet_with_the_expected_columns_wins_over_a_larger_one(read):
    content = workbook(large=[["a", "b"], [1, 2], [3, 4]], small=[["x"], [5]])
    assert cells(read(content, expected=["X"]).frame) == [["5"]]


def test_parquet_keeps_its_types(read):
    saved = pd.DataFrame(
        {" n ": pd.array([2**60 + 1, None]), "day": [dt.date(2024, 1, 31), None], "city": ["a", None]},
        index=[7, 3],
    )
    frame = read(saved.to_parquet()).frame
    assert (list(frame.columns), frame.index.tolist()) == (["n", "day", "city"], [1, 2])
    assert frame["n"].iloc[0] == 2**60 + 1
    assert read_dates(frame["day"])[0] == np.datetime64("2024-01-31")
    assert read_labels(frame["city"]).tolist() == ["a", None]


def test_other_columns_settle_the_decimal_mark_and_the_order_of_dates(read):
    frame = read("a;b;c;d\n1.234;0,5;01/02/2024;31/01/2024\n2.000;1;01/03/2024;01/02/2024\n").frame
    assert read_numbers(frame["a"]).tolist() == [1234, 2000]
    assert read_dates(frame.iloc[1:]["c"])[0] == np.datetime64("2024-03-01")


@pytest.mark.parametrize("text", ["a;b\n1.234;7\n", "a\tb\n1.234\t7\n", 'a,b\n"1,234",7\n'])
def test_a_number_that_nothing_settles_is_refused(read, text):
    with pytest.raises(InputError, match=r"on line 2, which could be 1.234 or 1234"):
        read_numbers(read(text).frame["a"])


def test_between_commas_a_point_is_a_decimal_point(read):
    assert read_numbers(read("a,b\n1.234,7\n").frame["a"]).tolist() == [1.234]


def test_finding_a_column():
    columns = ["Body Mass (g)", "T", "t", "bill_length"]
    assert find_column(columns, " body  mass (G)") == "Body Mass (g)"
    assert find_column(columns, "t") == "t"
    assert find_column(columns, "Bill Length") == "bill_length"
    with pytest.raises(InputError, match=r"no column 'bil_lenght'. Did you mean 'bill_length'"):
        find_column(columns, "bil_lenght")
    with pytest.raises(InputError, match="The columns are 'Body Mass"):
        find_column(columns, "zzz")
    with pytest.raises(InputError, match="could be any of"):
        find_column(["AB", "Ab"], "ab")


@pytest.mark.parametrize(
    ("name", "shape", "column", "first", "dropped"),
    [
        ("penguins", (344, 8), "bill_length_mm", 39.1, []),
        ("penguins_raw", (344, 17), "Delta 13 C (o/oo)", np.nan, ["Region", "Stage"]),
        ("titanic3", (1309, 14), "fare", 211.3375, ["name", "ticket"]),
        ("winequality-white", (4898, 12), "density", 1.001, []),
        ("day", (731, 16), "cnt", 985, ["instant"]),
        ("bank", (4521, 17), "balance", 1787, []),
        ("AirQualityUCI", (9357, 15), "AH", 0.7578, []),
    ],
)
def test_real_files(data_dir, name, shape, column, first, dropped):
    frame = read_table(data_dir / "tables" / f"{name}.csv").frame
    assert frame.shape == shape
    np.testing.assert_equal(read_numbers(frame[column])[0], first)
    assert [column.name for column in Encoder.fit(frame).columns if not column.used] == dropped


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.text('ab é,;\t|"\n', min_size=1).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_what_pandas_writes_is_read_back(tmp_path_factory, words, delimiter, encoding):
    words = ["a" + word.replace("\n", "\nb") + "b" for word in words]
    saved = pd.DataFrame({"n": range(len(words)), "word": words, "m": 5, "k": 6, "j": 7})
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    saved.to_csv(path, sep=delimiter, encoding=encoding, index=False)
    # A stray é among random letters is in no language, so no guess could be expected to find it.
    options = ReadOptions(encoding=encoding if encoding == "cp1252" else None)
    assert read_table(path, options=options).frame["word"].tolist() == words


def test_any_text_gives_a_table_or_a_message(read):
    random = np.random.default_rng(0)
    pieces = [*',;\t"\n\n\r #\0é', "a", "1", "1,5", "NA", "1/2/2024", "Total"]
    tables = 0
    for _ in range(150):
        text = "".join(pieces[at] for at in random.integers(len(pieces), size=random.integers(26)))
        try:
            frame = read(text).frame
            values = Encoder.fit(frame).transform(frame).values
        except DitherError:
            continue
        tables += 1
        assert len(values) == len(frame) and np.isfinite(values).all()
    # About a third are tables. Refusing them all would otherwise pass.
    assert tables >= 45


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*',;\t"\n #é', "a", "1", "1,5", "NA", "1/2/2024", "Total"]), max_size=25))
def test_any_text_in_quotes_is_one_cell(tmp_path_factory, pieces):
    cell = "<" + "".join(pieces) + ">"
    rows = [[str(row), cell if row == 2 else "plain", *"7" * 25] for row in range(5)]
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    pd.DataFrame(rows, columns=[f"c{at}" for at in range(27)]).to_csv(path, index=False)
    assert cells(read_table(path).frame) == rows


def test_subtotals_are_skipped_with_the_grand_total(tmp_path):
    lines = ["store,sales", "North,1", "North,2", "North Total,3", "Net Total,4", "South,5", "South Total,5"]
    (tmp_path / "t.csv").write_text("\n".join([*lines, "Grand Total,12"]))
    table = read_table(tmp_path / "t.csv")
    assert table.frame.store.tolist() == ["North", "North", "Net Total", "South"]
    assert "2 subtotals" in table.notes[-1]
