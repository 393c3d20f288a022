"""The console that commands print to."""

from rich.console import Console


def create_console(stderr: bool = False) -> Console:
    """Return a console that prints file and mixer names verbatim, without parsing them as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
