"""What the benchmarks share: timing a whole process, and timing a compiled program."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # the peak of resident memory
    output: str
    cpu_seconds: float  # over all threads


def whole_process(label: str, command: Sequence[str], environment: Mapping[str, str] = {}) -> Cost:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | dict(environment)) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    cost = Cost(time.perf_counter() - start, gigabytes, output, usage.ru_utime + usage.ru_stime)
    print(f"{label}: {cost.seconds:.1f} s, {gigabytes:.2f} GB, {cost.cpu_seconds:.1f} s of CPU", flush=True)
    return cost


def run_command(experiment: str, **keys: Any) -> list[str]:
    return [sys.executable, "-m", "precision_lab", "run", f"exp={experiment}", *(f"{k}={v}" for k, v in keys.items())]


def fastest(jobs: Mapping[str, Callable[[], Any]], rounds: int = 3) -> dict[str, float]:
    """Each job's best seconds. The jobs take turns, after one round that compiles."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    return {name: min(times[1:]) for name, times in seconds.items()}
