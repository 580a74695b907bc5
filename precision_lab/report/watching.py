"""Progress on standard error: a bar on a terminal, and in a log a plain line now and then."""

import contextlib
import datetime
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from precision_lab.errors import plain
from precision_lab.progress import listening

SHORTEST_PAUSE, LONGEST_PAUSE = 10.0, 300.0  # seconds between the lines of a log

_Advance = Callable[[float], None]


def watched(label: str) -> contextlib.AbstractContextManager[_Advance]:
    """Yields a function that is told each share of the work as it is done. It shows what the work `announce`s too."""
    console = Console(stderr=True)
    return _bar(label, console) if console.is_terminal or console.is_jupyter else logged(label)


@contextlib.contextmanager
def logged(label: str) -> Iterator[_Advance]:
    """A timer writes the lines, so they come during a long compilation too. Short work writes none."""
    state, ended = _State(label), threading.Event()

    def write_lines() -> None:
        started = time.monotonic()
        while not ended.wait(pause_after(time.monotonic() - started)):
            with contextlib.suppress(OSError):  # a closed log must not end the work
                print(state.line(time.monotonic() - started), file=sys.stderr, flush=True)

    timer = threading.Thread(target=write_lines, daemon=True)
    timer.start()
    try:
        with listening(state.begin):
            yield state.advance
    finally:
        ended.set()
        timer.join()


def pause_after(seconds: float) -> float:
    """It grows with the time so far, so that an hour writes some thirty lines."""
    return min(max(seconds / 4, SHORTEST_PAUSE), LONGEST_PAUSE)


@dataclass
class _State:
    label: str
    activity: str = ""
    done: float = 0.0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def begin(self, activity: str) -> None:
        self.activity = activity

    def advance(self, share: float) -> None:
        with self._lock:
            self.done += share

    def line(self, seconds: float) -> str:
        parts = [f"{datetime.timedelta(seconds=round(seconds))} elapsed"]
        if self.done:
            parts.append(f"{min(self.done, 0.99):.0%} done")
        if self.activity:
            parts.append(self.activity)
        return plain(f"{self.label}: {', '.join(parts)}")


@contextlib.contextmanager
def _bar(label: str, console: Console) -> Iterator[_Advance]:
    name, activity = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[activity]}"))
    columns = name, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), activity
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(plain(label), total=1, activity="")
        with listening(lambda activity: bar.update(task, activity=plain(activity))):
            yield lambda share: bar.advance(task, share)
