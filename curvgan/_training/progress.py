"""Progress on standard error: a bar in a terminal, and a few lines in a log or a notebook."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LINES_IN_A_LOG = 20


@contextmanager
def counting(total: int, done: int = 0, *, shown: bool = True) -> Iterator[Callable[[int, str], None]]:
    """The block reports how many are done, with a remark."""
    from rich.console import Console  # here, so that `import curvgan` stays light
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    # A notebook's own bar would need ipywidgets, and its kernel asks for colours, which passes for a terminal.
    is_terminal = sys.stderr.isatty()
    console = Console(stderr=True, markup=False, force_jupyter=False, force_terminal=is_terminal, quiet=not shown)
    remark = TextColumn("left  {task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), remark
    with Progress(*columns, console=console, disable=not is_terminal, refresh_per_second=2) as bar:
        task = bar.add_task("", total=total, completed=done)

        def report(count: int, text: str) -> None:
            bar.update(task, completed=count, description=text)
            if not is_terminal and (count % math.ceil(total / _LINES_IN_A_LOG) == 0 or count == total):
                console.print(bar.make_tasks_table(bar.tasks))

        yield report
