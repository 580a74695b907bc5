"""Saying what long work is at. Any layer may speak, and whoever began the work decides whether anyone sees it."""

import contextlib
from collections.abc import Callable, Iterator

_listeners: list[Callable[[str], None]] = []  # of the process, since a thread inherits no context


def announce(activity: str) -> None:
    """Names what is now under way, as in "scoring tensors". It prints nothing itself, so a loop may call it freely."""
    for listener in tuple(_listeners):
        listener(activity)


@contextlib.contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
