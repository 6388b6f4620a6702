"""Messages and progress, on standard error: a bar on a terminal, plain lines elsewhere."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

T = TypeVar("T")

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def warn(message: str) -> None:
    console.print(f"warning: {message}", style="yellow")


def announce(setup: dict[str, str], notes: Iterable[str]) -> None:
    for name, value in setup.items():
        console.print(f"{name:<12} {value}")
    for note in notes:
        console.print(f"note: {note}", style="yellow")


def progress_bar(shown: bool) -> Progress:
    return Progress(
        BarColumn(bar_width=16),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        disable=not (shown and console.is_terminal),
        redirect_stdout=False,
    )


def track(items: Iterable[T], description: str, total: int, shown: bool = True) -> Iterator[T]:
    with progress_bar(shown) as bar:
        task = bar.add_task(description, total=total)
        for done, item in enumerate(items, start=1):
            yield item
            bar.advance(task)
            if shown and bar.disable and (done == total or done % max(20, total // 10) == 0):
                console.print(f"{description}: {done}/{total}")
