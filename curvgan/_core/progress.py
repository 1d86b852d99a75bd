"""Progress on standard error: a bar in a terminal, and a few lines in a log or a notebook."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LINES_IN_A_LOG = 20


@contextmanager
def counting(total: int, done: int = 0, *, shown: bool = True) -> Iterator[Callable[[int, str], None]]:
    """Yield a function with which the block reports how many items are done, and a remark."""
    from rich.console import Console  # This is imported here to keep `import curvgan` light.
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    # Rich's notebook bar needs ipywidgets, and Rich mistakes a kernel that asks for colours for a terminal.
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
