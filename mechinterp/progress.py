"""Progress on stderr: a bar with the time left in a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_LOG_EVERY_S = 15


def note(message: str) -> None:
    Console(stderr=True).print(message, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def progress(
    description: str, total: int, done: int = 0, shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of units just finished."""
    console = Console(stderr=True, quiet=not shown)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=console,
        disable=not console.is_terminal,
        speed_estimate_period=300,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(description, total=total, completed=done)
        logged = time.monotonic()
        if shown and not console.is_terminal:
            note(f"{description}: {total - done} to do")

        def advance(count: int) -> None:
            nonlocal logged
            bar.advance(task, count)
            if shown and not console.is_terminal and time.monotonic() - logged > _LOG_EVERY_S:
                logged, state = time.monotonic(), bar.tasks[0]
                left = "" if state.time_remaining is None else f", about {state.time_remaining:.0f} s left"
                note(f"{description}: {state.completed:.0f} of {total}{left}")

        yield advance
