import subprocess
import sys

import pytest

from dither.cli import main

TABLE = "Readings\nsite;level;unit\n" + "".join(
    f"{'AB'[row % 2]};{f'{row},5' if row % 10 else -200};m\n" for row in range(40)
)


@pytest.fixture
def inspect(tmp_path, capsys):
    def inspect(text, *options):
        (tmp_path / "table.csv").write_text(text)
        with pytest.raises(SystemExit) as stop:
            main(["inspect", str(tmp_path / "table.csv"), *options])
        return stop.value.code, *capsys.readouterr()

    return inspect


def test_the_file_its_columns_and_the_warnings(inspect):
    code, out, _ = inspect(TABLE)
    assert code == 0
    assert out.splitlines()[:7] == [
        "40 rows, 3 columns.",
        "Read as UTF-8 text separated by semicolons, with decimal commas.",
        "Skipped 1 line above the header, starting with 'Readings'.",
        "",
        "  site   category with 2 levels",
        "  level  number from -200 to 39.5",
        "  unit   dropped: the same in every row",
    ]
    assert "--na -200" in out


def test_a_declared_code(inspect):
    _, out, _ = inspect(TABLE, "--na", "-200")
    assert "number from 1.5 to 39.5; 4 missing" in out
    assert "Warning" not in out


def test_a_bad_cell_fails_after_the_other_columns_are_shown(inspect):
    code, out, err = inspect(TABLE + "A;high;m\n")
    assert code == 1
    assert "category with 2 levels" in out
    assert err.startswith("Error: Column 'level' has 'high' on line 43")


def test_it_reads_a_pipe_without_loading_torch():
    script = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    script += "from dither.cli import main; main(['inspect', '-'])"
    out = subprocess.run([sys.executable, "-c", script], input=TABLE, capture_output=True, text=True).stdout
    assert out.startswith("40 rows")
    assert out.endswith("False\n")
