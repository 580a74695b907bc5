"""`kv_cache=`, and what the studies say of an H100."""

import shlex

import jax.numpy as jnp
import numpy as np
import pytest

import precision_lab as pl
from precision_lab.numerics.presets import fused_twin
from precision_lab.studies.experiments import get_experiment
from tests.printing import check_printed_form

pytestmark = pytest.mark.usefixtures("quick_compilation")


def config_of(experiment, **keys):
    return get_experiment(experiment).jobs(keys)[0].config


def caches(regimes):
    return {regime.name: regime.kv_cache for regime in regimes}


def test_the_key_reaches_all_but_the_reference_and_is_stored_so():
    config = config_of("kl_vs_fp32", kv_cache="Q8_0", regimes="bf16", candidates=[{"model": "a", "regime": "fp16"}])
    assert caches(config.regimes_used()) == {"fp32": None, "bf16": "q8_0", "fp16+q8_0": "q8_0"}
    assert config_of("kl_vs_fp32", **config.model_dump(mode="json")) == config
    assert config.model_dump(mode="json")["regimes"] == ["fp32", {"name": "bf16", "base": "bf16", "kv_cache": "q8_0"}]
    for experiment in ("kl_vs_fp32", "activation_audit", "greedy_divergence", "engine_mismatch"):
        assert caches(config_of(experiment, kv_cache="fp8", regimes="fp32").regimes) == {
            "fp32": None,
            "fp32+fp8": "fp8",
        }
    assert caches(config_of("engine_mismatch", kv_cache="fp8", sampler="bf16").rows) == {"fp32": None, "bf16": "fp8"}
    assert caches(config_of("engine_mismatch", kv_cache="fp8").rows) == {"fp32": None, "fp32+fp8": "fp8"}
    assert config_of("find_policy", kv_cache="q4_0").base.kv_cache == "q4_0"


def test_the_noise_floor_takes_no_cache_and_a_fused_twin_keeps_it():
    regimes = config_of("kl_vs_fp32", kv_cache="q4_0", regimes="fp64,fp16").regimes
    assert caches(regimes) == {"fp32": None, "fp64": None, "fp16": "q4_0"}
    assert caches([fused_twin(regimes[-1])]) == {"fp16_fused+q4_0": "q4_0"}
    assert list(caches(config_of("kl_vs_fp32", kv_cache="fp8", regimes="fp64").regimes)) == ["fp32", "fp64", "fp32+fp8"]


@pytest.mark.parametrize(
    ("fields", "message"), [({"promote_every": True}, "number of terms"), ({"accumulate_every": 128}, "promote_every")]
)
def test_what_only_looks_like_a_promotion_is_refused(fields, message):
    with pytest.raises(pl.InputError, match=message):
        pl.get_regime({"base": "fp8", "accumulator": "h100", **fields})


@pytest.mark.heavy
def test_a_candidate_that_quantises_its_own_activations_takes_no_chip(copy_checkpoint, tmp_path):
    candidate = {"model": copy_checkpoint("stored/ct_fp8_dynamic"), "regime": {"base": "bf16", "accumulator": "h100"}}
    with pytest.raises(pl.InputError, match="would not reach the emulated h100"):
        pl.run("kl_vs_fp32", model=candidate["model"], candidates=[candidate], max_tokens=32, out=tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kv_cache": "q5_0"}, "q8_0"),
        ({"kv_cache": "fp8,q8_0"}, "sweep.kv_cache"),
        ({"kv_cache": "fp8", "regimes": [{"base": "bf16", "kv_cache": "q4_0"}]}, "clashes"),
        ({"kv_cache": "fp8", "candidates": [{"model": "a", "kv_cache": "q4_0"}]}, "clashes"),
    ],
)
def test_an_unclear_cache_is_refused(keys, message):
    with pytest.raises(pl.InputError, match=message):
        config_of("kl_vs_fp32", **keys)


@pytest.mark.heavy
def test_a_long_window_reports_its_positions_and_fp8_attention_points_to_an_h100(copy_checkpoint, tmp_path, cli):
    model, text = copy_checkpoint(max_position_embeddings=2048), tmp_path / "text.txt"
    text.write_text("".join(np.random.default_rng(0).choice(list("abcde"), 1024)))
    regimes = 'regimes=[fp8_attention,{"name":"cached","base":"fp32","kv_cache":"q4_0"}]'
    candidates = f'candidates=[{{"model":"{model}","kv_cache":"q4_0"}}]'
    status, printed = cli(
        "run", "exp=kl_vs_fp32", f"model={model}", f"text={text}", "seq_len=1024", regimes, candidates
    )
    assert status == 0
    (run,) = pl.load_results("results")
    assert "KL at positions 512 to 1023" in run.shown.index and "long FP8 sums of fp8_attention" in printed
    assert "emulated KV cache: q4_0 for cached, q4_0 for llama" in printed
    summary = pl.load_results("results").table("summary").set_index("regime")
    assert summary.kl_mean["llama"] == summary.kl_mean["cached"] > 0
    assert summary.bits_per_weight["llama"] == 16
    assert ["1,024 terms" in reason for reason in summary.reason] == [False, True, False, False]
    (command,) = (finding.code for finding in run.findings if "h100" in finding.code)
    on_h100 = pl.get_regime(shlex.split(command)[-1].removeprefix("regimes="))
    assert (on_h100.attention, on_h100.chip.name) == ("fp8", "h100")


@pytest.mark.heavy
def test_only_long_fp8_sums_in_fp32_are_remarked_on():
    a = np.ones((2, 1024), np.float32)
    table = pl.compare(lambda a, b: a @ b.T, a, a, regimes=["fp8", "fp8_block", "int8"]).set_index("regime")
    assert ['"accumulator": "h100"' in reason for reason in table.reason] == [False, True, False, False]
    assert "H100" not in pl.compare(lambda a, b: a @ b.T, a[:, :256], a[:, :256], regimes="fp8").reason.iloc[-1]


@pytest.mark.heavy
def test_so_are_those_that_the_function_casts_itself():
    def product(a, b):
        return jnp.dot(a.astype(jnp.float8_e4m3fn), b.astype(jnp.float8_e4m3fn), preferred_element_type=jnp.float32)

    a = np.ones((2, 1024), np.float32)
    reason = pl.compare(product, a, a.T, regimes="as_written").reason.iloc[-1]
    assert '{"base": "fp32", "as_written": true, "name": "as_written_h100", "accumulator": "h100"}' in reason


@pytest.mark.heavy
def test_promotion_saves_fp8_attention_on_a_long_context(tmp_path):
    run = pl.run("fp8_attention", lengths=[256, 32_768], queries=2, head_size=8, out=tmp_path)
    check_printed_form(run)
    errors = run.summary.set_index(["regime", "length"]).relative_error
    assert errors["fp32"].max() < 1e-5
    assert errors["h100", 32_768] > 0.1 > 0.02 > errors["h100", 256]
    assert errors["h100_promoted", 32_768] < 0.01
