"""An accelerator's plan, run on the CPU: what it reads and fetches is counted, and its figures are the laptop's."""

import collections
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

import precision_lab as pl
from precision_lab.data.windows import Window
from precision_lab.devices.compiler import get_backend
from precision_lab.models.flax.decoder import Decoder
from precision_lab.models.flax.families import read_config
from precision_lab.models.flax.families.llama import llama_config
from precision_lab.models.staged import count_parameters, weights_of
from precision_lab.streaming.plan import Plan, plan_for
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.regime_sources import compare_regimes
from precision_lab.streaming.residence import placed
from precision_lab.streaming.stages import run_stages

pytestmark = pytest.mark.usefixtures("quick_compilation")

H100 = 80 * 10**9
REGIMES = [pl.get_regime("fp32"), pl.get_regime("bf16")]
WINDOWS = [Window(i, row) for i, row in enumerate(np.random.default_rng(0).integers(200, size=(4, 16), dtype=np.int32))]


class Watched:
    """Random weights for an architecture, which tell `on_read` of each read."""

    def __init__(self, layers=2, vocabulary=256, on_read=lambda weight: None):
        raw = llama_config(vocabulary=vocabulary, width=16, layers=layers, heads=2, seq_len=16)
        model = Decoder(read_config(raw, "")[1])
        self.stages, self.head, self.on_read = model.stages, model.head, on_read

    def read(self, weight, rows=slice(None)):
        values = np.random.default_rng(0).standard_normal(weight.shape, np.float32)[rows]
        if values.size:
            self.on_read(weight)
        return values

    def module_name(self, scope):
        return None


@pytest.mark.heavy
def test_where_the_model_fits_each_weight_is_read_once_for_all_regimes_groups_and_passes():
    reads, backend = collections.Counter(), get_backend().filling(H100)
    model = placed(Watched(on_read=lambda weight: reads.update([weight.path])), backend)
    programs, plan = Programs(model, backend), Plan(group_tokens=32, batch_tokens=32, head_tokens=64, threads=1)
    for _ in range(2):
        compare_regimes(model, WINDOWS, REGIMES, programs, plan=plan)
    assert reads == dict.fromkeys(weights_of(model), 1)


def test_a_model_stays_on_the_device_up_to_half_of_its_memory():
    model = Watched()
    size = 4 * count_parameters(weights_of(model).values())
    assert placed(model, get_backend().filling(2 * size)) is not model
    assert placed(model, get_backend().filling(2 * size - 2)) is model is placed(model, get_backend().filling(None))


def test_where_it_does_not_fit_the_next_block_is_read_before_it_is_asked_for():
    has_begun, backend = threading.Event(), get_backend().filling(1000)
    model = Watched(on_read=lambda weight: weight.path.startswith("layers.1.") and has_begun.set())
    plan = plan_for(model, 16, backend)
    stages = run_stages(model, Programs(model, backend), REGIMES[:1], plan.groups(WINDOWS)[0], plan)
    assert [next(stages)[0].scope for _ in range(2)] == ["embed", "layers.0"]
    assert has_begun.wait(60)


@pytest.mark.parametrize("name", ["gpt2", "flan_t5"])
@pytest.mark.heavy
def test_both_plans_give_the_same_figures(name, copy_checkpoint, cli):
    words = "run", "exp=kl_vs_fp32", f"model={copy_checkpoint(name)}", "regimes=bf16", "seq_len=32", "max_tokens=1200"
    assert cli(*words, "out=laptop")[0] == cli(*words, "out=large", "device_memory=80GB")[0] == 0
    laptop, large = pl.load_results("laptop")[0], pl.load_results("large")[0]
    assert "Planned for" not in (laptop.path / "report.html").read_text("utf-8")
    assert "Planned for 80 GB: weights stay on the device" in (large.path / "report.html").read_text("utf-8")
    assert large.manifest["plan"]["batch_tokens"] > 1200 > laptop.manifest["plan"]["batch_tokens"]
    assert_allclose(*(run.table("positions").nll_fp32 for run in (large, laptop)), atol=1e-4)
    assert laptop.summary.kl_mean_low[1] < large.summary.kl_mean[1] < laptop.summary.kl_mean_high[1]


@pytest.mark.slow
def test_doctor_shows_the_plan(tiny, cli):
    status, printed = cli("doctor", f"model={tiny}", "device_memory=80GB")
    assert status == 0 and "up to 40 GB stay on the device" in printed and "16384" in printed
