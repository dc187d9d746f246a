"""Arguments that several commands take, and what they name."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from dither.errors import InputError

TableArgument = Annotated[
    str,
    typer.Argument(
        metavar="TABLE",
        show_default=False,
        help="A CSV, TSV, Excel, Parquet or JSON Lines file, or - for standard input.",
    ),
]
ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", show_default=False, help="A file saved by dither fit.")
]


def named_columns(columns: Collection[str], lists: Sequence[str] | None) -> list[str]:
    """The columns in lists such as "a,b". A name that has a comma of its own is given alone."""
    from dither._reading import find_column, matching_columns

    names = [
        name
        for text in lists or ()
        for name in ([text] if matching_columns(columns, text) else text.split(","))
        if name.strip()
    ]
    return list(dict.fromkeys(find_column(columns, name) for name in names))


def open_model(path: Path, table: str) -> Any:
    """Both files are looked for first, since loading torch takes seconds."""
    for source in [path] if table == "-" else [path, Path(table)]:
        if not source.expanduser().exists():
            raise InputError(f"There is no file at {source}.")
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls", ".parquet", ".jsonl") and not _is_safetensors(
        path
    ):
        raise InputError(f"{path} is a table, not a model. The model comes first, then the table.")
    from dither import _archive
    from dither._estimators import rebuild_estimator

    return rebuild_estimator(_archive.read(path, "table model"), path)


def _is_safetensors(path: Path) -> bool:
    with path.expanduser().open("rb") as file:
        return file.read(9)[8:] == b"{"
