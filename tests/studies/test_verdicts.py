"""What a verdict on a model with a text needs: enough text, room before overflow, and a cause that was tried."""

import math
import shlex

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

import precision_lab as pl
from precision_lab.analysis.budgets import Limits
from precision_lab.analysis.intervals import positions_to_settle
from precision_lab.analysis.ranges import operations
from precision_lab.analysis.verdicts import least_room
from precision_lab.data.windows import LONG_WINDOW, Window
from precision_lab.devices.compiler import get_backend
from precision_lab.models.loader import open_checkpoint
from precision_lab.questions.judge import judge
from precision_lab.runs.findings import Kind
from precision_lab.streaming.headroom import Gauge, GaugedPrograms, can_overflow
from precision_lab.streaming.probing import probe_regimes
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.regime_sources import compare_regimes
from precision_lab.subjects.staged import StagedSubject
from tests.printing import job_in

pytestmark = pytest.mark.usefixtures("quick_compilation")

SHORT = {"text": "bundled:paragraph", "max_tokens": 48}
PEAK = ["verdict", "peak", "peak_scope", "peak_op", "headroom"]
FP32, FP16 = pl.get_regime("fp32"), pl.get_regime("fp16")


@pytest.fixture(scope="module")
def scaled(copy_checkpoint):
    """Makes a checkpoint whose tensors, named by the ends of their names, are multiplied by those factors."""

    def make(factors, family="llama", **config):
        file = copy_checkpoint(family, **config) / "model.safetensors"
        tensors = {name: np.array(x, np.float32) for name, x in load_file(file).items()}
        for end, factor in factors.items():
            (name,) = (name for name in tensors if name.endswith(end))
            tensors[name] *= factor
        save_file(tensors, file)
        return file.parent

    return make


def loud_mlp(factor):
    return {"layers.1.mlp.up_proj.weight": factor, "layers.1.mlp.down_proj.weight": 1 / factor}


@pytest.fixture(scope="module")
def near_the_ceiling(scaled):
    return scaled(loud_mlp(2**11))


def test_the_text_that_settles_a_verdict_grows_with_the_square_of_the_gap():
    assert positions_to_settle(100, mean=1.0, upper=4.0, budget=2.0) == 900
    assert positions_to_settle(123, mean=1.0, upper=3.0, budget=2.0) == 500
    assert positions_to_settle(2, mean=0.0, upper=math.nan, budget=2.0) == 32
    assert positions_to_settle(100, mean=2.0, upper=3.0, budget=2.0) is None


@pytest.mark.parametrize(
    ("positions", "mean", "upper", "verdicts"),
    [
        (31, 0.0, 0.0, ["safe", "safe", "unverified", "unverified"]),
        (32, 0.0, 0.0, ["safe", "safe", "safe", "safe"]),
        (500, 0.009, 0.011, ["safe", "safe", "unverified", "unverified"]),
        (2, 0.02, math.nan, ["safe", "safe", "degraded", "degraded"]),
    ],
)
def test_only_a_regime_that_rounds_nothing_is_safe_on_any_text(tiny, positions, mean, upper, verdicts):
    model = open_checkpoint(str(tiny))
    summary = pd.DataFrame({
        "regime": ["fp32", "fp64", "bf16", "candidate"],
        "kl_mean": [0, 0, mean, mean],
        "kl_mean_high": [0, 0, upper, upper],
    }).assign(positions=positions, nonfinite_positions=0, kl_mean_low=0, top1_flips=0)  # fmt: skip
    subject = StagedSubject(model, [], Programs(model, get_backend()), Limits())
    measured = subject.measurements(summary, list(map(pl.get_regime, summary.regime[:3])), candidates=[FP32])
    assert [judge(each, Limits()).name for each in measured] == verdicts


def test_only_a_format_with_less_range_and_no_scale_can_overflow():
    assert all(can_overflow(pl.get_regime(name)) for name in ("fp16", "fp16_amp", "fp16_fused", "fp8_unscaled"))
    assert not any(can_overflow(pl.get_regime(name)) for name in ("fp32", "bf16", "tf32", "fp8", "int4", "nvfp4"))


@pytest.mark.heavy
@pytest.mark.parametrize("study", ["kl_vs_fp32", "activation_audit"])
def test_a_few_tokens_give_no_pass_and_the_next_command_reads_enough(study, tiny, cli):
    status, printed = cli("run", f"exp={study}", f"model={tiny}", "max_tokens=24", "regimes=fp16", "fail_on=degraded")
    (run,) = pl.load_results()
    assert status == 1 and run.summary.verdict.tolist() == ["safe", "unverified"]
    assert "needs at least 32 scored positions, and this text has 24" in run.summary.reason[1]
    assert run.summary.reason[1] in run.findings[0] and "fp16 is unverified" in printed
    command = shlex.split(run.answer[-1].code)
    assert {f"exp={study}", "max_tokens=64", "regimes=fp16"} <= set(command)


@pytest.mark.heavy
def test_a_search_on_a_few_tokens_is_unverified(tiny, tmp_path):
    run = pl.run("find_policy", model=tiny, text="bundled:paragraph", max_tokens=24, out=tmp_path)
    assert run.summary.meets_budget.tolist() == [True, False, False] and run.summary.kl_mean.max() < 1e-3
    assert "is unverified" in run.findings[0] and "at least 32" in " ".join(run.findings_of(Kind.CAUTION))
    settling = job_in(run.findings_of(Kind.NEXT)[0]).config
    assert (settling.text, settling.max_tokens) == ("bundled:passages", 4096)


@pytest.mark.heavy
def test_both_studies_find_the_same_operation_tight(near_the_ceiling, cli):
    keys = f"model={near_the_ceiling}", "text=bundled:paragraph", "max_tokens=48", "regimes=fp16", "fail_on=tight"
    rows = []
    for study in ("activation_audit", "kl_vs_fp32"):
        status, printed = cli("run", f"exp={study}", *keys, f"out={study}")
        rows.append(pl.load_results(study).summary.loc[1, PEAK].tolist())
        assert status == 1
    assert rows[1] == pytest.approx(rows[0]) and rows[1][0] == "tight"
    assert f"{rows[1][3]} in {rows[1][2]} reaches" in " ".join(printed.split())
    assert cli("run", "exp=kl_vs_fp32", *keys, "headroom=1")[0] == 0


@pytest.mark.heavy
def test_a_candidate_is_tight_by_its_own_peaks(tiny, near_the_ceiling, tmp_path):
    candidate = {"model": str(near_the_ceiling), "regime": "fp16", "name": "rescaled"}
    run = pl.run("kl_vs_fp32", model=tiny, **SHORT, regimes="fp16", candidates=[candidate], out=tmp_path)
    assert run.verdicts == {"fp16": "safe", "rescaled": "tight"}
    assert run.summary.peak_scope[2].startswith("layers.1.mlp")


def peaks_both_ways(folder, regime, windows):
    """From the gauge, and from an audit's probes."""
    model, backend = open_checkpoint(str(folder)), get_backend()
    programs = GaugedPrograms(model, backend, FP32)
    compare_regimes(model, windows, [FP32], programs)
    reference = FP32.model_copy(update={"fused": regime.fused})
    table = operations(*probe_regimes(model, windows, [reference, regime], backend).values())
    return Gauge(model, windows, backend, programs).peak(regime), least_room(table), table


def windows_of(*lengths):
    return [Window(i, np.random.default_rng(i).integers(256, size=n, dtype=np.int32)) for i, n in enumerate(lengths)]


@pytest.mark.slow
@pytest.mark.parametrize("regime", ["fp16_fused", "fp16_naive", "fp8_unscaled"])
def test_the_gauge_agrees_with_an_audit(near_the_ceiling, regime):
    gauged, audited, _ = peaks_both_ways(near_the_ceiling, pl.get_regime(regime), windows_of(40))
    assert gauged == pytest.approx(audited)


@pytest.mark.slow
def test_a_harmless_overflow_leaves_its_room(scaled):
    folder = scaled({"h.1.mlp.c_fc.weight": 64, "h.1.mlp.c_proj.weight": 1 / 64}, "gpt2")
    gauged, audited, table = peaks_both_ways(folder, FP16, windows_of(40))
    assert set(table.overflow) == {"", "harmless"} and gauged == pytest.approx(audited) and gauged.headroom > 8


@pytest.mark.slow
def test_scores_are_gauged_inside_the_loop_of_a_long_window(scaled):
    folder = scaled({"layers.1.self_attn.q_proj.weight": 2**8}, max_position_embeddings=2 * LONG_WINDOW)
    gauged, audited, _ = peaks_both_ways(folder, FP16, windows_of(LONG_WINDOW + 1, 40))
    assert gauged.size == pytest.approx(audited.size, rel=1e-4)
    assert gauged.scope == audited.scope == "layers.1.attention.scores" and gauged.headroom > 2


@pytest.mark.heavy
def test_an_overflow_is_at_fault_where_widening_it_cures(scaled, tmp_path):
    folder = scaled({"layers.1.self_attn.o_proj.weight": 2**10})
    run = pl.run("activation_audit", model=folder, **SHORT, regimes="fp16_naive", out=tmp_path)
    row = run.summary.iloc[1]
    assert (row.first_scope, row.cause, row.cause_confirmed) == ("layers.1.mlp.norm", "zeroes", True)
    assert row.kl_if_promoted < 1e-3 < 0.1 < row.kl_mean
    assert "First at fault is square" in run.findings[0] and "With FP32 for norm, the mean KL is" in run.findings[0]


@pytest.mark.heavy
def test_an_overflow_that_others_follow_is_not_said_to_be_the_cause(faulty, tmp_path):
    run = pl.run("activation_audit", model=faulty, **SHORT, regimes="fp16", out=tmp_path)
    row = run.summary.iloc[1]
    assert np.isnan(row.kl_if_promoted) and not row.cause_confirmed and row.kl_if_all_promoted < 1e-3
    assert "alone does not cure it" in run.findings[0] and "layers.1.mlp.down" in run.findings[0]
    assert "at fault" not in run.findings[0]


@pytest.mark.slow
def test_only_the_cache_that_needs_it_is_widened(scaled, tmp_path):
    quiet = {f"layers.{layer}.self_attn.o_proj.weight": 1e-4 for layer in (0, 2)}
    keys = {"base": "tf32", "kv_cache": "q4_0", "kl_budget": 1e-4}  # whose linear layers are scored, and need nothing
    run = pl.run("find_policy", model=scaled(quiet), **SHORT, **keys, out=tmp_path)
    assert run.table("rules").part.tolist() == ["kv_cache in layers.1"]
    assert run.summary.meets_budget.tolist() == [True, False, True]
