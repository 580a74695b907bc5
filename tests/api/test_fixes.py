"""Where rounding costs most in a function, and the search for its fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import precision_lab as pl
from tests.functions import distance, judged, normal, run

pytestmark = pytest.mark.usefixtures("quick_compilation")

ARGS = normal(0, 8, 8) / 3, normal(1, 600, 8)


def recurrence(w, x, dtype=jnp.float32):
    with pl.scope("project"):
        x = x.astype(dtype) @ w.astype(dtype)
    with pl.scope("state"):  # it moves by less than BF16's step
        x = lax.scan(lambda h, u: (h + (u - h) / 2048,) * 2, jnp.ones(8, dtype), x)[1]
    with pl.scope("readout"):
        return x * 3


@pytest.mark.parametrize(("dtype", "regime"), [(jnp.float32, "bf16"), (jnp.bfloat16, "as_written")])
@pytest.mark.heavy
def test_the_audit_names_the_scope_where_rounding_costs_most(dtype, regime):
    found = judged(lambda w, x: recurrence(w, x, dtype), *ARGS, regime=regime)
    assert (found["cause"], found["first_scope"]) == ("rounding", "state")
    assert found["kl_if_promoted"] < 0.01 < found["relative_error"]


@pytest.mark.heavy
def test_the_search_promotes_that_scope_alone_and_its_regime_runs():
    fix = pl.find_policy(recurrence, *ARGS, base="bf16", logits=False)
    assert list(map(str, fix.rules)) == ["state → fp32"]
    assert distance(run(recurrence, fix, *ARGS), recurrence(*ARGS)) < 0.01
    assert distance(run(recurrence, "bf16", *ARGS), recurrence(*ARGS)) > 0.1


def test_a_base_that_meets_the_budget_gets_no_rule():
    assert pl.find_policy(jax.nn.gelu, ARGS[0], base="bf16", logits=False).rules == ()


def test_code_in_no_scope_is_promoted_without_the_scopes_in_it(tmp_path):
    def model(x):
        return (pl.scope("inner")(jnp.tanh)(x) + 300) - 300

    (tmp_path / "fix.yaml").write_text(pl.find_policy(model, ARGS[0], base="bf16", logits=False).to_yaml())
    table = pl.explain(model, ARGS[0], regime=tmp_path / "fix.yaml")
    assert table.format.tolist() == ["bf16", "fp32", "fp32"]


def test_a_budget_that_no_rule_can_meet_is_a_warning():
    with pytest.warns(UserWarning, match="No promotion meets the budget of 1e-05"):
        pl.find_policy(jnp.tanh, ARGS[0], base="bf16_naive", kl_budget=1e-5, logits=False)


def test_a_total_that_only_the_accumulator_holds_is_not_safe():
    def mean(x):
        return x.sum() / x.size

    x = np.full(1000, 100, np.float32)
    assert np.isinf(mean(jnp.float16(x)))
    found = judged(mean, x, regime="fp16")
    assert found["verdict"] == "broken" and np.isnan(found["real_error"]) and found["worst_error"] == 0
    with_a_rule = {"base": "fp16", "rules": [{"scope": "other", "format": "fp32"}]}  # which has no witness
    found = judged(lambda x: pl.scope("other")(jnp.sin)(mean(x)), x, regime=with_a_rule)
    assert found["verdict"] == "unverified" and "keeps sums in FP32" in found["reason"]
    assert judged(jnp.mean, x, regime="fp16")["verdict"] == "safe"


def clock(y):
    def step(time, _):
        return time + 0.01, y * jnp.sin(time)

    return lax.scan(step, jnp.zeros((), y.dtype), length=1000)[1]


MERELY_CAST = {
    "a clock": (clock, normal(0, 2)),
    "positions": (lambda x: x * jnp.cos(jnp.arange(2048, dtype=x.dtype)), normal(0, 2048)),
    "an embedding's gradient": (jax.grad(lambda table: table[np.zeros(2000, int)].mean()), normal(0, 8, 8)),
    "a scattered difference": (lambda x: x[:1].at[np.zeros(2000, int)].subtract(x), np.full(2000, 0.1, np.float32)),
}


@pytest.mark.parametrize(("fn", "x"), MERELY_CAST.values(), ids=MERELY_CAST)
@pytest.mark.heavy
def test_what_breaks_when_it_is_merely_cast_is_broken(fn, x):
    by_hand = distance(pl.jit(fn)(jnp.bfloat16(x)), fn(jnp.asarray(x)))
    row = pl.compare(fn, x, regimes="bf16", logits=False).iloc[1]
    assert by_hand > 0.5 and row.worst_error < 0.01
    assert (row.verdict, row.real_error) == ("broken", pytest.approx(by_hand, rel=1e-3))


def test_positions_that_are_fp32_in_any_case_raise_no_doubt():
    assert judged(lambda x: x * jnp.cos(jnp.arange(2048.0)), normal(0, 2048), regime="bf16")["verdict"] == "safe"


def test_the_search_spells_out_what_a_mere_cast_would_lose():
    fn, x = MERELY_CAST["positions"]
    fix = pl.find_policy(fn, x, base="bf16", logits=False)
    assert fix.rules and judged(fn, x, regime=fix)["verdict"] == "safe"


def test_a_function_that_widens_for_itself_is_told_why_the_regime_does_not():
    found = judged(lambda x: jnp.std(x), 200 * normal(0, 64), regime="fp16")
    assert found["verdict"] == "broken" and "As written, on float16 arguments, it is within" in found["reason"]


def test_where_two_scopes_share_a_fault_no_third_is_blamed():
    def model(x):
        return pl.scope("down")(jnp.subtract)(pl.scope("up")(jnp.add)(pl.scope("sound")(jnp.sin)(x), 300), 300)

    assert judged(model, normal(0, 64), regime="bf16")["first_scope"] in ("up", "down")


def test_keys_that_spell_the_same_path_are_two_outputs():
    assert judged(lambda x: {"a": {"b": x + 1000 - 1000}, "a.b": x}, normal(0, 8), regime="bf16")["verdict"] == "broken"
