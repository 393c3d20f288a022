"""Progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn


def create_progress(console: Console) -> Progress:
    _, *bar_and_times = Progress.get_default_columns()
    description = TextColumn("{task.description}", markup=False)
    return Progress(description, *bar_and_times, MofNCompleteColumn(), console=console, transient=True)


@contextmanager
def open_progress_bar(progress: Progress, description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Show a bar while the block runs. Yields a function that sets the completed count, or by default adds one."""
    task = progress.add_task(description, total=total)
    try:
        yield lambda done=None: progress.update(task, advance=1, completed=done)
    finally:
        progress.remove_task(task)
