"""What a file cannot settle is refused with the name of an option, and the option settles it."""

import pandas as pd
import pytest


@pytest.fixture
def inspect(cli, tmp_path):
    def run(content, *options):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        run = cli("inspect", tmp_path / "t.csv", *options)
        return run._replace(out=" ".join(run.out.split()), err=" ".join(run.err.split()))

    return run


@pytest.mark.parametrize(
    ("text", "option", "value", "reading"),
    [
        ("a;b\n1.250;x\n3.500;y\n", "--decimal", ",", "number from 1250 to 3500"),
        ("a;b\n1.250;x\n3.500;y\n", "--decimal", ".", "number from 1.25 to 3.5"),
        ('a,b\n"1,250",x\n"3,500",y\n', "--decimal", ".", "number from 1250 to 3500"),
        ("a,b\n01/02/2024,x\n01/03/2024,y\n", "--dates", "day-first", "from 2024-02-01 to 2024-03-01"),
        ("a,b\n01/02/2024,x\n01/03/2024,y\n", "--dates", "month-first", "from 2024-01-02 to 2024-01-03"),
        ("a,b\n1,x\n2,y\n3,x\n4,y\nother,x\n", "--category", "A", "a category with 5 levels"),
    ],
)
def test_a_refusal_names_the_option_that_settles_it(inspect, text, option, value, reading):
    refused, settled = inspect(text), inspect(text, option, value)
    assert refused.code == 1 and option in refused.err
    assert settled.code == 0 and reading in settled.out


@pytest.mark.parametrize(
    ("text", "options", "reading"),
    [
        ("a,b\n1.250,x\n3.500,y\n", ["--decimal", ","], "number from 1250 to 3500"),
        ("a,b\n01.02.2024,x\n01.13.2024,y\n", ["--dates", "month-first"], "from 2024-01-02 to 2024-01-13"),
        ("größe,b\n1,x\n2,y\n".encode("cp850"), ["--encoding", "cp850"], "größe number"),
        ('\ufeff"a,1",b\n1,x\n2,y\n', ["--encoding", "UTF8"], "a,1 number"),
    ],
)
def test_an_option_overrides_a_default(inspect, text, options, reading):
    assert reading in inspect(text, *options).out


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\n1.5,x\n3.500,y\n", ["--decimal", ","], "'1.5' on line 2, which does not fit --decimal ,"),
        ("a\n01/02/2024\n01/13/2024\n", ["--dates", "day-first"], "line 3, which does not fit --dates"),
        ("a\nü\n".encode("cp1252"), ["--encoding", "utf-8"], "Give the right --encoding"),
        ("a\n1\n", ["--encoding", "klingon"], "--encoding 'klingon' is not known"),
        ("a\n1\n", ["--encoding", "hex"], "--encoding 'hex' is not known"),
        ("a\n1\n", ["--sheet", "one"], "is not a workbook"),
    ],
)
def test_an_option_that_does_not_fit_is_refused(inspect, text, options, message):
    run = inspect(text, *options)
    assert run.code == 1 and message in run.err


def test_an_accent_far_down_is_still_utf_8(inspect):
    assert "Read as UTF-8" in inspect("a,b\n" + "some words,1\n" * 30_000 + "café,2\n").out


def test_thousands_among_counts(inspect):
    rows = [f'"{sold:,}","{9 * sold + 1000:,}",{sold % 90}' for sold in range(400, 3000, 150)]
    out = inspect("\n".join(["sold,stock,back", *rows, '5,"2,000","2,041"'])).out
    assert "stock number from 2000 to 27550" in out
    assert "back number from 10 to 2041" in out


def test_na_is_missing_in_a_file_that_writes_it_among_numbers(inspect):
    assert "a category with 3 levels b" in inspect("a,b\nTX,1\nNA,2\nCA,3\n").out
    assert "a category with 2 levels; 1 missing" in inspect("a,b\nTX,1\nNA,2\nCA,NA\n").out


def test_sheets_that_fit_alike_need_a_choice(cli, tmp_path):
    with pd.ExcelWriter(book := tmp_path / "t.xlsx") as writer:
        pd.DataFrame({"x": [1, 2, 3], "y": 4}).to_excel(writer, sheet_name="Spring", index=False)
        pd.DataFrame({"x": [5, 6], "y": 7}).to_excel(writer, sheet_name="Autumn", index=False)
        pd.DataFrame({"name": ["x", "y"], "is": "a size"}).to_excel(writer, sheet_name="Key", index=False)
    for run in (cli("inspect", book), cli("fit", book, "--target", "y", "--out", tmp_path / "m")):
        assert run.code == 1 and "The sheets 'Spring', 'Autumn' of" in run.err and "--sheet" in run.err
    assert "number from 5 to 6" in cli("inspect", book, "--sheet", "autumn").out
    assert "'Spring', 'Autumn', 'Key'" in " ".join(cli("inspect", book, "--sheet", "Fall").err.split())


def test_the_options_of_a_fit_carry_over(cli, tmp_path):
    rows = [
        f"{1 + at % 9}.250,01.{1 + at % 12:02}.2024,{at % 3},{'éø'[at % 2]},{at % 9 + 0.5}"
        for at in range(20)
    ]
    header, model = "load,day,depot,côte,y\n", tmp_path / "model"
    (tmp_path / "train.csv").write_text(header + "\n".join(rows), "cp850")
    options = ["--encoding", "cp850", "--decimal", ",", "--dates", "month-first", "--category", "depot"]
    run = cli("fit", tmp_path / "train.csv", "--target", "y", "--out", model, "--effort", 0.05, *options)
    assert run.code == 0 and "category with 3 levels" in run.err
    (tmp_path / "alike.csv").write_text(header + rows[4], "cp850")
    (tmp_path / "clean.csv").write_text(header + "5250,2024-01-05,1,é,4.5", "utf-8")
    alike, clean = (cli("predict", model, tmp_path / name).table() for name in ("alike.csv", "clean.csv"))
    pd.testing.assert_frame_equal(alike, clean)
