"""`dither inspect`."""

import typer


def inspect(table: str) -> None:
    """Show how a table and each of its columns would be read."""
    from dither.tables._encoding import Encoder
    from dither.tables._reading import read_table

    for column in Encoder.fit(read_table(table).frame).columns:
        typer.echo(f"{column.name}: {column.reading}")
