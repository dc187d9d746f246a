"""Messages print on a Windows console, whose encoding has no Greek."""

import ast
from pathlib import Path

import dither

ROOT = Path(dither.__file__).parent
# These name the signs that a table may hold, or label a plot.
NOT_PRINTED = (
    "plots",
    "_reading/_dates",
    "_reading/_files/_decoding",
    "_reading/_files/_layout",
    "_reading/_names",
    "_reading/_numbers",
    "_reading/_units",
    "_study/scoring/_writing",
)


def strings(path):
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str)]


def test_every_message_fits_windows_1252():
    unprintable = [
        (path.name, text)
        for path in ROOT.rglob("*.py")
        if not path.relative_to(ROOT).as_posix().startswith(NOT_PRINTED)
        for text in strings(path)
        if text.encode("cp1252", "replace").decode("cp1252") != text
    ]
    assert not unprintable
