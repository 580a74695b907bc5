from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest

import precision_lab as pl
from precision_lab.devices.compiler import get_backend
from precision_lab.profiling.timing import Stopwatch, Timing, Workload, time_workload
from precision_lab.studies.throughput.findings import display, findings
from precision_lab.studies.throughput.run import summarise
from tests.printing import check_printed_form


class Machine:
    """A program and a clock. Compiling takes 100 s, the first call 10 s, and each later one 1 s."""

    def __init__(self):
        self.now, self.states = 0, []

    def lower(self, *args):
        return self

    def compile(self):
        self.now += 100
        return self

    def memory_analysis(self):
        sizes = {"argument": 8, "output": 12, "alias": 8, "temp": 30}
        return SimpleNamespace(**{f"{name}_size_in_bytes": size for name, size in sizes.items()})

    def __call__(self, state):
        self.now += 1 if self.states else 10
        self.states.append(int(state))
        return state + 1, None


def test_compilation_and_the_warmup_are_kept_out_of_the_timings():
    machine = Machine()
    watch = Stopwatch(warmup=2, repeats=3, min_seconds=3.5, clock=lambda: machine.now)
    timing = time_workload(
        Workload(machine, ()), lambda: (np.int32(0),), get_backend(), watch, carries=True, way_out=""
    )
    assert timing == Timing(compile_seconds=100, bytes=42, calls=4, seconds=[1, 1, 1])
    assert machine.states == list(range(14))


def test_rates_have_their_units_and_an_emulated_regime_is_marked():

    def row(regime, *seconds):
        timings = dict.fromkeys(["matmul", "forward", "step"], Timing(2, 10**6, 1, list(seconds)))
        return {"regime": regime, "emulated": regime == "fp8"} | summarise(timings, matmul_size=1000, tokens=4 * 50)

    summary = pd.DataFrame([row("fp32", 0.5, 1, 4), row("bf16", 2, 2, 2), row("fp8", 5, 5, 6)])
    assert display(summary).fp32.tolist() == [
        *["natively", "2", "0.5 to 4", "200", "50 to 400", "1,000", "500 to 4,000", "1", "1", "6.0"]
    ]
    bf16, fp8 = findings(summary)
    assert bf16 == "A bf16 step takes 2.00 times as long as fp32's, which is within their spread."
    assert fp8.startswith("A fp8 step takes 5.00 times as long as fp32's. It is emulated")


@pytest.mark.heavy
@pytest.mark.usefixtures("quick_compilation")
def test_a_rule_that_training_takes_is_timed_and_one_that_matches_nothing_is_refused(tmp_path):
    def timed(*rules):
        keys = {"width": 32, "layers": 1, "vocabulary": 64, "batch_size": 1, "seq_len": 4, "matmul_size": 32}
        regimes = [{"name": "mine", "base": "bf16", "rules": rules}]
        run = pl.run("throughput", **keys, regimes=regimes, min_seconds=0, repeats=2, out=tmp_path)
        check_printed_form(run)
        return run.summary

    assert timed({"role": "loss", "format": "fp32"}, {"role": "head", "recipe": "fp8"}).emulated.tolist() == [0, 1]
    with pytest.raises(pl.InputError, match="nowhere"):
        timed({"scope": "nowhere", "format": "fp32"})


@pytest.mark.many_devices
@pytest.mark.usefixtures("quick_compilation")
def test_a_run_on_a_mesh_holds_a_share_of_the_state(tmp_path):
    keys = {"regimes": "fp32", "width": 64, "vocabulary": 8192, "batch_size": 1, "seq_len": 4, "matmul_size": 64}
    runs = pl.run("throughput", **keys, min_seconds=0, repeats=2, out=tmp_path, sweep={"mesh.model": [1, 4]})
    whole, split = runs.summary.step_peak_bytes
    assert len(jax.devices()) == 4
    assert whole > 12 * runs[0].manifest["model"]["parameters"] > split
    assert len(runs[1].table("timings")) == 3 * 2
