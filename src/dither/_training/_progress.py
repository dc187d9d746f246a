"""The progress bar, on standard error."""

import contextlib
from collections.abc import Callable, Iterator

Update = Callable[[int, dict[str, float]], None]
_SHOWN = {"nll": "NLL", "kl": "KL", "validation_nll": "validation NLL"}


@contextlib.contextmanager
def progress_bar(label: str, total: int, *, enabled: bool) -> Iterator[Update]:
    """Yields a function that takes the steps done so far and the latest entry of the history."""
    if not enabled:
        yield lambda steps, entry: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn(label),
        progress.BarColumn(bar_width=20),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        progress.TextColumn("{task.description}"),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)

        def update(steps: int, entry: dict[str, float]) -> None:
            scores = "  ".join(f"{shown} {entry[key]:.4g}" for key, shown in _SHOWN.items() if key in entry)
            bar.update(task, completed=steps, description=scores)

        yield update
