"""A cause is the operation whose widening removes the fault. Each here is planted at a known line."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import precision_lab as pl
from tests.functions import distance, judged, line_of, normal, run

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("quick_compilation")]

X = normal(0, 4, 8)


def place(found):
    return [found[key] for key in ("first_line", "first_op", "first_phase", "first_iteration", "cause")]


def test_an_epsilon_is_blamed_and_not_the_division_that_it_fails():
    def normalised(x):
        x = jnp.tanh(x)
        size = abs(x).sum(-1, keepdims=True) + 1e-9
        return x / size

    table = pl.audit(normalised, X * (np.arange(4) > 0)[:, None], logits=False)
    assert place(table.attrs) == [line_of(normalised, "1e-9"), "add", "forward", None, "underflow"]
    assert table.line[table.overflow == "fatal"].tolist() == [line_of(normalised, "x / size")]


def test_an_underflow_that_a_derivative_divides_by_lies_in_the_forward_pass():
    def length(x):
        squares = x * x
        return jnp.sqrt(squares.sum(-1)).sum()

    table = pl.audit(jax.grad(length), 1e-5 * X, logits=False)
    assert place(table.attrs) == [line_of(length, "x * x"), "mul", "forward", None, "underflow"]
    assert "The forward pass stays finite, and the backward pass does not" in table.findings[1]


def test_an_overflow_in_a_derivative_is_named_by_the_line_that_it_differentiates():
    def inverse(x):
        y = 1e-3 / x
        return jnp.sum(y * y)

    x = np.float32([2e-3, 1])
    assert np.isfinite(inverse(jnp.float16(x)))
    table = pl.audit(jax.grad(inverse), x, logits=False)
    assert place(table.attrs) == [line_of(inverse, "1e-3 / x"), "integer_pow", "backward", None, "fatal"]
    assert "the derivative of div" in table.findings[1]


def test_a_total_of_constant_cotangents_overflows_and_is_no_mask():
    def spread(x):
        return (x + jnp.zeros(40_000, x.dtype)).astype(jnp.float32).sum() * -2

    table = pl.audit(jax.grad(spread), jnp.float16(0), regime="as_written", logits=False)
    fault = table.query("overflow == 'fatal'").iloc[0]
    assert (fault.peak, fault.phase, table.attrs["cause"]) == (80_000, "backward", "fatal")


@pytest.mark.parametrize(("regime", "size", "cause"), [("fp16", 3e4, "fatal"), ("bf16", 300, "rounding")])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_pass_of_a_loop_is_the_index_of_its_slice(regime, size, cause, reverse):
    def layer(x, offset):
        moved = (x + offset) * 4
        return moved / 4 - offset, None

    def stack(offsets, x):
        return lax.scan(layer, x, offsets, reverse=reverse)[0]

    found = judged(stack, np.float32([0, size, 0, 0, 0]), X, regime=regime)
    assert (found["first_line"], found["first_iteration"], found["cause"]) == (line_of(layer, "* 4"), 1, cause)


def test_the_pass_is_that_of_the_outer_loop_and_unknown_under_a_branch():
    def step(x, gain):
        return x * gain / gain

    def nested(gains, x):
        return lax.scan(lambda x, gain: (lax.fori_loop(0, 3, lambda _, y: step(y, gain), x), None), x, gains)[0]

    def branching(gains, x):
        return lax.scan(lambda x, gain: (lax.cond(gain > 1, step, lambda x, _: x, x, gain), None), x, gains)[0]

    gains = np.float32([1, 2, 6e4, 2])
    assert [judged(fn, gains, X)["first_iteration"] for fn in (nested, branching)] == [2, None]


def test_what_remat_computes_again_is_still_the_forward_pass():
    found = judged(jax.grad(lambda x: jax.checkpoint(lambda x: jnp.log1p(jnp.exp(x)))(x).sum()), 20 * X)
    assert [found[key] for key in ("first_op", "first_phase", "first_scope")] == ["exp", "forward", ""]


def test_an_input_that_overflows_is_no_underflow():
    assert judged(lambda x: jnp.minimum(x / 1e4, 10), np.float32([1, 7e4]))["cause"] == "clips"


def test_a_running_total_is_at_fault_in_no_one_pass():
    def accumulate(w, batches):
        def step(total, x):
            term = x @ w
            return total + term, None

        return lax.scan(step, jnp.zeros(8, w.dtype), batches)[0]

    args = jnp.bfloat16(abs(normal(1, 8, 8))), jnp.bfloat16(abs(normal(2, 700, 8)))
    found = judged(accumulate, *args, regime="as_written")
    assert place(found) == [line_of(accumulate, "total + term"), "add", "forward", None, "rounding"]


def test_two_faults_are_named_together():
    def twice(x):
        first = x * x / 1e4
        second = x * 1e3 / 1e4
        return first + second

    table = pl.audit(twice, np.float32([1, 300]), logits=False)
    assert table.attrs["first_line"] == line_of(twice, "x * x")
    assert f"not enough. Together with {line_of(twice, 'x * 1e3')}" in table.findings[1]


def test_an_error_that_is_spread_has_no_confirmed_cause():
    def chain(x):
        x = pl.scope("a")(jnp.multiply)(x, 1.25)
        x = pl.scope("b")(jnp.multiply)(x, 1.375)
        x = pl.scope("c")(jnp.multiply)(x, 1.125)
        return pl.scope("d")(jnp.multiply)(x, 1.625)

    table = pl.audit(chain, normal(0, 1000), regime="bf16", logits=False, kl_budget=1e-4)
    assert (table.attrs["first_line"], table.attrs["cause_confirmed"]) == (None, False)
    assert table.findings[1].startswith("No cause was confirmed")


def test_where_the_witness_is_worse_the_cause_is_in_what_it_ran():
    def waves(x):
        x = jnp.tanh(x)
        times = jnp.arange(x.size, dtype=x.dtype)
        return x * jnp.cos(times.astype(jnp.float32)).astype(x.dtype)

    found = judged(waves, normal(0, 2000), regime="bf16")
    assert found["worst_error"] < 0.01 and place(found) == [
        line_of(waves, "arange"),
        "iota",
        "forward",
        None,
        "rounding",
    ]


def test_a_constant_that_the_witness_rounds_before_tracing_is_found():
    def attend(x):
        scores = x @ x.T / 8
        masked = jnp.where(np.tri(4, k=-1, dtype=bool), scores, -2.4e38)
        return jax.nn.softmax(masked)

    with np.errstate(over="ignore"):
        assert judged(attend, X, regime="fp16")["first_line"] == line_of(attend, "jnp.where")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_another_function_as_reference_is_no_fault_of_a_constant(dtype):
    table = pl.audit(lambda x: x.astype(dtype)[::-1] * 0.3, X, regime="as_written", reference=lambda x: x * 0.3)
    assert table.attrs["cause"] == "logic" and "Precision is not the cause" in table.findings[-1]


def decayed(x, dtype=jnp.bfloat16):
    x = jnp.tanh(x.astype(dtype))
    moved = x + 300 - 300
    return moved * 2


def test_a_fix_for_a_function_as_written_names_its_lines_and_runs(tmp_path):
    line = line_of(decayed, "x + 300").rpartition("/")[2]
    with pytest.warns(UserWarning, match=f"computes these lines in FP32: {line}"):
        fix = pl.find_policy(
            decayed, X, base="as_written", logits=False, reference=functools.partial(decayed, dtype="f4")
        )
    assert list(map(str, fix.rules)) == [f"{line} → fp32"] and fix.widened_lines == (line,)
    (tmp_path / "fix.yaml").write_text(fix.to_yaml())
    assert pl.get_regime(tmp_path / "fix.yaml") == fix
    exact = decayed(X, jnp.float32)
    assert distance(run(decayed, fix, X), exact) < 0.01 < distance(run(decayed, "as_written", X), exact)
    assert pl.explain(decayed, X, regime=fix).query("op in ['tanh', 'add']").format.tolist() == ["bf16", "fp32"]
    with pytest.raises(pl.InputError, match="is as_written, which only"):
        pl.run("kl_vs_fp32", regimes=[tmp_path / "fix.yaml"], out=tmp_path)


def test_any_fix_says_its_lines_and_rests_on_no_name():
    def model(x):
        with pl.scope("norm"):
            x = x / jnp.sqrt(jnp.mean(x * x))
        return x + 1

    fix = pl.find_policy(model, 300 * X, base="fp16", logits=False)
    assert list(map(str, fix.rules)) == ["norm → fp32"] and line_of(model, "jnp.sqrt").rpartition("/")[2] in str(fix)
    assert judged(model, 300 * X, regime=fix)["verdict"] == "safe"
