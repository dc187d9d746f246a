import io

import pytest

from dither.cli._terminal import show_table


@pytest.fixture
def shown(monkeypatch):
    def shown(rows, *, encoding="utf-8", columns=None, figures=False):
        stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        stream.isatty = lambda: columns is not None
        with monkeypatch.context() as patch:
            patch.setenv("COLUMNS", str(columns or 20))
            patch.setattr("sys.stdout", stream)
            show_table(rows, figures=figures)
        return stream.buffer.getvalue().decode(encoding).splitlines()

    return shown


def test_a_name_is_neither_markup_nor_a_command(shown):
    assert shown([["[/bold] :smile:", "a"], ["\x1b[2J", "b"]]) == [
        "  [/bold] :smile:  a",
        r"  \x1b[2J          b",
    ]


def test_wide_and_escaped_letters_keep_the_columns_straight(shown):
    rows = [["東京", "a"], ["é", "b"]]
    assert shown(rows) == ["  東京  a", "  é     b"]
    assert shown(rows, encoding="cp1252") == [r"  \u6771\u4eac  a", "  é             b"]


def test_figures_are_aligned_on_the_right(shown):
    assert shown([["", "RMSE"], ["model", "1"]], figures=True) == ["          RMSE", "  model      1"]


def test_only_a_terminal_wraps_and_nothing_is_cut(shown):
    rows = [["x" * 150, "y " * 100]]
    assert len(shown(rows)) == 1
    lines = shown(rows, columns=40)
    assert max(map(len, lines)) <= 40
    assert ("".join(lines).count("x"), "".join(lines).count("y")) == (150, 100)
