"""Running a template that came with a download, in bounded time and memory.

Jinja's sandbox keeps a template from files and from Python's insides, but any of dozens of its filters and operators
can fill the memory or run for hours. So templates run in a process of their own, which the system holds to limits.
"""

import atexit
import contextlib
import functools
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from precision_lab.data import jinja_worker

_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Fault:
    """Why a template gave no text."""

    kind: Literal["syntax", "raised", "time", "memory", "length", "depth"]
    said: str = ""  # by Jinja, or by the template


def render(source: str, variables: Mapping[str, Any], seconds: float) -> str | Fault:
    """`seconds` are the processor's, so a busy machine refuses no more than an idle one."""
    request = pickle.dumps((source, dict(variables), seconds))
    with _ONE_AT_A_TIME:
        worker, line = _worker(os.getpid()), b""
        assert worker.stdin and worker.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                worker.stdin.write(request)
                worker.stdin.flush()
            line = worker.stdout.readline()
        finally:
            if not line:  # it has ended, or else Ctrl-C has left it with an answer that nobody will read
                _worker.cache_clear()
                _stop(worker)
    if line:
        answer = json.loads(line)
        return answer["text"] if "text" in answer else Fault(answer["fault"], answer.get("said", ""))
    if sys.platform != "win32" and worker.returncode == -signal.SIGPROF:
        return Fault("time")
    return Fault("raised", f"the process that runs it ended with status {worker.returncode}")


@functools.cache
def _worker(parent: int) -> subprocess.Popen[bytes]:
    """One for each `parent`, since a fork must not share its pipes. Its own session keeps Ctrl-C from it."""
    worker = subprocess.Popen(
        [sys.executable, "-P", jinja_worker.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    atexit.register(_stop, worker)
    return worker


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()
