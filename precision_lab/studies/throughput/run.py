import functools
from typing import Any

import numpy as np
import pandas as pd

from precision_lab.devices.stacks import stacked
from precision_lab.models.scratch import llama_of
from precision_lab.models.staged import count_parameters, weights_of
from precision_lab.models.stored.source import locate_model
from precision_lab.numerics.regime import Regime
from precision_lab.profiling.timing import Stopwatch, Timing, normal, time_workload
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.commands import next_step
from precision_lab.studies.throughput.findings import brief, display, findings
from precision_lab.studies.throughput.keys import Config
from precision_lab.studies.throughput.workloads import Workloads, model_of
from precision_lab.training.language_model import random_weights
from precision_lab.training.state import widths_of


def run(config: Config, context: Context) -> Outcome:
    model = model_of(config.model, config.batch_size, **config.sizes)
    workloads = Workloads(model, context.backend, config.batch_size, config.seq_len)
    workloads.check(*config.regimes)
    weights = functools.cache(lambda: random_weights(model, 0))

    watch, rows, repeats = Stopwatch(config.warmup, config.repeats, config.min_seconds), [], []
    for regime in config.regimes:
        with widths_of(regime):
            timings = _time(workloads, regime, weights, watch, config.matmul_size)
        figures = summarise(timings, config.matmul_size, tokens=config.batch_size * config.seq_len)
        rows.append({"regime": regime.name, "emulated": context.backend.emulates(regime)} | figures)
        repeats += [
            {"regime": regime.name, "program": name, "repeat": i, "calls": timing.calls, "seconds": seconds}
            for name, timing in timings.items()
            for i, seconds in enumerate(timing.seconds)
        ]
        context.progress(1 / len(config.regimes))

    summary = pd.DataFrame(rows)
    name = config.model or llama_of(**config.sizes).name
    identity = {"name": f"{name}, random weights", "parameters": count_parameters(weights_of(model).values())}
    # Its windows were sized for timing, and its model may be a config.json alone.
    leaving = ("seq_len",) if config.model and _has_a_tokenizer(config.model) else ("seq_len", "model")
    regimes = config.regimes[1:] or ["bf16"]
    return Outcome(
        tables={"summary": summary, "timings": pd.DataFrame(repeats)},
        display=display(summary),
        brief=brief(summary),
        answer=findings(summary),
        next_steps=[
            next_step("see what they cost in accuracy", "kl_vs_fp32", config, leaving=leaving, regimes=regimes)
        ],
        notes=[
            f"Each figure is the median of {config.repeats} timings. Memory is one device's, as the compiler counts it."
        ],
        identity={"model": identity},
        trains=True,
    )


def _has_a_tokenizer(model: str) -> bool:
    source = locate_model(model)
    return bool(source.ggufs or source.find("tokenizer.json"))


def summarise(timings: dict[str, Timing], matmul_size: int, tokens: int) -> dict[str, float]:
    """Medians over the repeats, with the least and the most. Rates are those of all devices together."""
    seconds = {name: np.array(timing.seconds) for name, timing in timings.items()}
    figures = {
        "matmul_gflops": 2 * matmul_size**3 / 1e9 / seconds["matmul"],
        "forward_tokens_per_second": tokens / seconds["forward"],
        "step_seconds": seconds["step"],
    }
    statistics: dict[str, Any] = {"": np.median, "_min": np.min, "_max": np.max}
    return {
        **{name + end: float(of(values)) for name, values in figures.items() for end, of in statistics.items()},
        **{f"{name}_peak_bytes": timings[name].bytes for name in ("forward", "step")},
        "compile_seconds": sum(timing.compile_seconds for timing in timings.values()),
    }


def _time(workloads: Workloads, regime: Regime, weights: Any, watch: Stopwatch, matmul_size: int) -> dict[str, Timing]:
    timed = functools.partial(time_workload, backend=workloads.backend, watch=watch)
    matmul, forward, step = workloads.matmul(regime, matmul_size), workloads.forward(regime), workloads.step(regime)
    params = functools.cache(lambda: stacked(weights(), workloads.scanned.stacks(regime)))
    smaller = "Lower batch_size or seq_len, or take a smaller model."
    return {  # the largest first, so that what cannot fit is refused before anything is timed
        "step": timed(
            step,
            lambda: (workloads.first_state(regime, params()), *step.args[1:]),
            carries=True,
            way_out=smaller,
        ),
        "forward": timed(forward, lambda: (regime.policy.cast_to_param(params()), *forward.args[1:]), way_out=smaller),
        "matmul": timed(matmul, lambda: tuple(map(normal, matmul.args, (0, 1))), way_out="Lower matmul_size."),
    }
