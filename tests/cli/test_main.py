import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import dither
from dither.cli import _app, main


def heavy_imports(code):
    """What a fresh interpreter prints, and which of the slow packages it loaded."""
    report = "print('loaded', *{'torch', 'numba', 'sklearn', 'matplotlib', 'pandas'} & set(sys.modules))"
    script = f"import atexit, sys\natexit.register(lambda: {report})\n{code}"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    printed, _, loaded = output.rpartition("loaded")
    return printed, loaded.split()


def test_importing_dither_loads_neither_torch_nor_numba():
    assert heavy_imports("import dither") == ("", [])


def test_torch_loads_on_first_use():
    assert "torch" in heavy_imports("import dither; dither.metrics")[1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--help"], "demo"),
        (["demo", "--help"], "dither-demo"),
        (["fit", "--help"], "--target"),
        (["--version"], dither.__version__),
    ],
)
def test_help_and_version_load_nothing_slow(arguments, expected):
    printed, loaded = heavy_imports(f"from dither.cli import main; main({arguments})")
    assert expected in printed
    assert loaded == []


def test_an_unknown_command_is_named(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["dmeo"])
    assert stop.value.code == 2
    assert "dmeo" in capsys.readouterr().err


def test_an_unusable_folder_gives_a_message_and_no_traceback(tmp_path):
    (tmp_path / "taken").touch()
    command = [sys.executable, "-m", "dither", "demo", "--out", str(tmp_path / "taken")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: Cannot write in {tmp_path / 'taken'}")
    assert "Traceback" not in result.stderr


def test_messages_name_only_options_that_exist():
    commands = typer.main.get_command(_app).commands.values()
    options = {name for command in commands for parameter in command.params for name in parameter.opts}
    package = Path(dither.__file__).parent
    folders = ("cli", "_reading", "_study", "_scoring", "_report")
    sources = [path for folder in folders for path in (package / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"--[a-z][a-z-]+", path.read_text("utf-8"))}
    assert named - options == {"--help", "--version"}
