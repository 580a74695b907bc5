"""`find_policy`: the search, on a model with a planted fault and on a real one."""

import jax.numpy as jnp
import numpy as np
import pytest

import precision_lab as pl

pytestmark = pytest.mark.usefixtures("quick_compilation")

SHORT = {"text": "bundled:paragraph", "max_tokens": 48}


def test_the_found_policy_is_small_and_works_as_a_regime(faulty, tmp_path):
    run = pl.run("find_policy", model=faulty, **SHORT, verify_text="bundled:prompts", kl_budget=1e-3, out=tmp_path)
    base, found = run.summary.iloc[1], run.summary.iloc[2]
    assert np.isnan(base.kl_mean) and found.kl_mean < 1e-3 and found.meets_budget
    assert set(run.table("rules").part) == {"layers.1.mlp.up", "activation", "layers.1.mlp.down"}
    assert 0 < found.fp32_flop_share < 0.2
    again = pl.run("kl_vs_fp32", model=faulty, **SHORT, regimes=[run.path / "regime.yaml"], out=tmp_path)
    assert again.summary.kl_mean[1] == pytest.approx(found.kl_mean_search)


@pytest.mark.slow
def test_a_budget_that_cannot_be_met_is_said_to_be_so(tiny, tmp_path):
    keys = {"base": "fp8", "promote_to": "bf16", "kl_budget": 1e-9, "verify_text": "bundled:long"}
    run = pl.run("find_policy", model=tiny, **SHORT, **keys, out=tmp_path)
    assert run.findings[-1].startswith("No promotion meets the budget")
    assert not run.summary.meets_budget[2]


def test_a_mapping_with_a_narrow_cache_is_a_base(tiny, tmp_path):
    base = {"base": "fp32", "rules": [{"role": "kv_cache", "recipe": "mxfp4"}]}
    run = pl.run("find_policy", model=tiny, **SHORT, verify_text="bundled:prompts", base=base, out=tmp_path)
    assert run.summary.meets_budget.tolist() == [True, False, True]
    assert run.table("rules").part.str.contains("kv").all()


def test_a_cast_with_no_scale_has_the_ceiling_of_its_own_format():
    def model(w, x):
        return pl.scope("loud")(jnp.matmul)(x, w)

    w, x = np.eye(2, dtype=np.float32), np.float32([[448, 1]])
    with pytest.warns(UserWarning, match="could still overflow dot_general in loud, whose headroom is 1"):
        assert not pl.find_policy(model, w, x, base="fp8_unscaled", logits=False).rules
    assert str(*pl.find_policy(model, w, 2 * x, base="fp8_unscaled", logits=False).rules) == "loud → fp32"


@pytest.mark.hub
def test_pythia_is_repaired(tmp_path):
    base, found = (row for _, row in pl.run("find_policy", out=tmp_path).summary[1:].iterrows())
    assert np.isnan(base.kl_mean) and found.kl_mean < 2e-3 and found.fp32_flop_share < 0.55
