"""`parity` on small JAX functions. The arrays have few shapes, as each operation is compiled once for each."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import precision_lab as pl
from precision_lab import figures
from tests.functions import distance, kernel_of, line_of, normal

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("quick_compilation")]

X, WEIGHTS, BIASES = normal(0, 6, 8), normal(1, 3, 8, 8) / 3, normal(2, 3, 8)
ROWS = normal(4, 64, 8)


def block(x, weight, bias, eps=1e-5, gain=1.0):
    with jax.named_scope("norm"):
        hidden = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)
    with jax.named_scope("linear"):
        hidden = hidden @ weight
        hidden = hidden if bias is None else hidden + bias
    with jax.named_scope("activation"):
        hidden = jnp.tanh(hidden * 0.7 * gain)
    return x + hidden


def net(x, dtype=jnp.float32, **in_layer_1):
    x = x.astype(dtype)
    for layer, (weight, bias) in enumerate(zip(WEIGHTS.astype(dtype), BIASES.astype(dtype), strict=True)):
        with jax.named_scope(f"layers.{layer}"):
            x = block(x, **{"weight": weight, "bias": bias, **(in_layer_1 if layer == 1 else {})})
    return x


def said(found):
    return " ".join(found.findings)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_rounding_is_explained_and_a_far_smaller_bug_is_not(dtype):
    right = pl.parity(net, functools.partial(net, dtype=dtype), X, fail_on="unexplained")
    assert right.attrs["gap"] == pytest.approx(distance(net(jnp.asarray(X), dtype), net(jnp.asarray(X))), rel=1e-3)
    assert right.attrs["gap_without_rounding"] < 1e-14
    assert right.attrs["first_scope"] is None

    wrong = pl.parity(net, functools.partial(net, dtype=dtype, eps=1.1e-5), X)
    assert wrong.attrs["verdict"] == "unexplained"
    assert 1e-8 < wrong.attrs["gap_without_rounding"] < 1e-6
    assert (wrong.attrs["first_scope"], wrong.attrs["reference_scope"]) == ("layers.1.norm", "layers.1.norm")
    assert (wrong.attrs["first_op"], wrong.attrs["first_line"]) == ("add", line_of(block, "rsqrt"))
    assert f"the number {float(dtype(1.1e-5)):.6g}, and the reference has 1e-05" in said(wrong)


@pytest.mark.parametrize(
    ("bug", "scope", "words"),
    [
        ({"gain": 1.25}, "activation", "are 1.25 times the reference's"),
        ({"weight": WEIGHTS[1].T}, "linear", "transposed, the candidate agrees"),
        ({"bias": None}, "linear", "the reference applies an array of shape (8,) that the candidate has nowhere"),
    ],
)
def test_a_simple_difference_is_named(bug, scope, words):
    found = pl.parity(net, functools.partial(net, **bug), X)
    assert found.attrs["first_scope"] == f"layers.1.{scope}"
    assert words in said(found)


def test_a_table_with_other_values_is_pointed_out():
    def rotated(x, base=100.0, combine=jnp.multiply):
        return jnp.tanh(combine(x @ WEIGHTS[0], jnp.cos(jnp.arange(6.0)[:, None] * base ** (-jnp.arange(8) / 8))))

    assert "reads a table which depends on no input" in said(pl.parity(rotated, lambda x: rotated(x, 500.0), X))
    assert "reads a table" not in said(pl.parity(rotated, lambda x: rotated(x, combine=jnp.add), X))


def test_outputs_in_another_order_or_shifted_are_said_to_be():
    assert "in another order" in said(pl.parity(net, lambda x: net(x).T.reshape(x.shape), X))
    assert "in another order" in said(pl.parity(net, lambda x: net(x).reshape(x.T.shape), X))
    assert "shifted by one position" in said(pl.parity(net, lambda x: jnp.roll(net(x), 1, 0), X))


def test_a_scan_on_one_side_is_matched_pass_by_pass():
    def scanned(x, epsilons):
        return jax.lax.scan(lambda x, layer: (block(x, *layer), None), x, (WEIGHTS, BIASES, np.float32(epsilons)))[0]

    assert pl.parity(net, lambda x: scanned(x, [1e-5] * 3), X).attrs["verdict"] == "explained"
    found = pl.parity(net, lambda x: scanned(x, [1e-5, 1e-5, 1e-4]), X).attrs
    assert (found["first_scope"], found["first_iteration"], found["reference_scope"]) == ("norm", 2, "layers.2.norm")


def test_a_token_at_a_time_is_matched_with_all_at_once():
    def stepwise(x, **bug):
        return jnp.concatenate([net(x[t : t + 1], **(bug if t > 2 else {})) for t in range(len(x))])

    found = pl.parity(net, functools.partial(stepwise, eps=1e-3), X).attrs
    assert (found["first_scope"], found["reference_scope"]) == ("layers.1.norm", "layers.1.norm")


def test_a_branch_is_blamed_though_another_goes_on_matching_after_it():
    def parallel(x, eps):
        with jax.named_scope("first"):
            first = block(x, WEIGHTS[0], BIASES[0], eps)
        return first + net(x)

    assert pl.parity(lambda x: parallel(x, 1e-5), lambda x: parallel(x, 1e-4), X).attrs["first_scope"] == "first.norm"


def test_a_constant_that_was_narrowed_before_tracing_is_told_from_a_wrong_one():
    def decayed(x, rate):
        return functools.reduce(lambda y, _: y * rate, range(100), x) + 1

    narrow = pl.parity(lambda x: decayed(x, 0.999), lambda x: decayed(x.astype(jnp.bfloat16), 0.999), X)
    assert narrow.attrs["gap"] > 0.05
    assert narrow.attrs["verdict"] == "explained"
    assert "0.999 became 1 before tracing" in said(narrow)
    assert pl.parity(lambda x: decayed(x, 0.999), lambda x: decayed(x, 1.0), X).attrs["verdict"] == "unexplained"


def test_rounding_that_cannot_be_taken_out_is_allowed_for_and_owned_up_to():
    gains = 1 + normal(3, 8, 1) / 4
    folded = (gains * WEIGHTS[0]).astype(jnp.bfloat16)
    found = pl.parity(lambda x: (x * gains.T) @ WEIGHTS[0], lambda x: x @ folded, X)
    assert found.attrs["verdict"] == "explained"
    assert found.attrs["gap_without_rounding"] < found.attrs["allowance"] < 0.02
    assert "would not show" in said(found)
    assert pl.parity(lambda x: x @ WEIGHTS[0], lambda x: x @ folded, X).attrs["verdict"] == "unexplained"


def test_a_narrow_number_that_the_other_side_lacks_is_worked_out_and_hides_nothing():
    def reference(x):
        return net(jnp.exp(x * 0.3))

    def port(x, rate=0.3, **bug):
        return net(jnp.exp2(x.astype(jnp.bfloat16) * (rate * math.log2(math.e))), **bug)

    right = pl.parity(reference, port, X)
    assert right.attrs["gap_without_rounding"] <= right.attrs["allowance"] < 1e-7
    assert "0.432809 became 0.433594 before tracing" in said(right)
    assert pl.parity(reference, functools.partial(port, eps=1e-3), X).attrs["first_scope"] == "layers.1.norm"
    assert pl.parity(reference, functools.partial(port, rate=0.302), X).attrs["verdict"] == "unexplained"


def test_a_narrow_weight_that_a_loop_reads_in_pieces_hides_nothing():
    def by_head(x, **bug):
        heads = [x @ piece.astype(jnp.bfloat16) for piece in np.split(ROWS[:8], 4, axis=1)]
        return net(jnp.concatenate(heads, axis=1), **bug)

    def reference(x):
        return net(x @ ROWS[:8])

    assert pl.parity(reference, by_head, X).attrs["gap_without_rounding"] < 1e-14
    assert pl.parity(reference, functools.partial(by_head, eps=1e-4), X).attrs["first_scope"] == "layers.1.norm"


def test_a_fresh_batch_norm_is_not_taken_for_its_gain_of_ones():
    ones = np.ones(8, np.float32)

    def port(x):
        return x.astype(jnp.bfloat16) * jax.lax.rsqrt(jnp.asarray(ones, jnp.bfloat16) + 1e-5)

    assert pl.parity(lambda x: x / jnp.sqrt(jnp.asarray(ones) + 1e-5) * ones, port, X).attrs["verdict"] == "explained"
    assert pl.parity(lambda x: x * ones, port, X).attrs["verdict"] == "unexplained"


def test_fp64s_own_rounding_is_no_bug_where_large_sums_cancel():
    found = pl.parity(lambda x: x.var(0), lambda x: (x * x).mean(0) - x.mean(0) ** 2, X + 3000).attrs
    assert 1e-11 < found["gap_without_rounding"] < found["allowance"] <= 1e-7


def test_an_edited_weight_of_a_16_bit_checkpoint_is_not_taken_for_its_original():
    first, second = WEIGHTS[:2].astype(jnp.bfloat16).astype(np.float32)
    edited = second * np.float32(1.001)
    found = pl.parity(lambda x: x @ first @ second, lambda x: x @ first @ edited, X)
    assert found.attrs["verdict"] == "unexplained"
    originals = pl.parity(lambda x: x @ first @ second, lambda x: x @ WEIGHTS[0] @ WEIGHTS[1], X)
    assert originals.attrs["verdict"] == "explained"


def test_outputs_are_paired_whatever_their_names_and_layouts():
    def reference(x):
        return {"hidden": net(x), "input": x * 2}

    found = pl.parity(reference, lambda x: (x * 2, net(x).T[None], x.sum(0)), X)
    assert found.attrs["verdict"] == "explained"
    assert "Only the candidate returns 2" in said(found)
    assert pl.parity(reference, lambda x: (x * 3, net(x)), X).attrs["verdict"] == "unexplained"
    assert pl.parity(reference, lambda x: {"hidden": x * 2, "input": net(x)}, X).attrs["verdict"] == "unexplained"
    with pytest.raises(pl.InputError, match=r"shape \(6, 8\).* shape \(8,\)"):
        pl.parity(net, lambda x: net(x)[0], X)


def test_a_nan_on_one_side_is_never_explained():
    assert pl.parity(net, lambda x: net(x).at[0, 0].set(jnp.nan), X).attrs["verdict"] == "unexplained"


def test_padding_may_be_masked_in_any_way_and_a_later_bug_is_still_placed():
    def attend(x, attention_mask, fill, gain=1.0):
        visible = jnp.tri(x.shape[1], dtype=bool) & (attention_mask[:, None] == 1)
        weights = jnp.nan_to_num(jax.nn.softmax(jnp.where(visible, x @ x.mT, fill)))
        with jax.named_scope("after"):
            return jnp.tanh(jnp.sin(weights @ x) * gain)

    reference, lowest = functools.partial(attend, fill=-jnp.inf), jnp.finfo(jnp.float32).min
    inputs = X.reshape(2, 3, 8), np.array([[0, 1, 1], [1, 1, 1]])
    assert pl.parity(reference, functools.partial(attend, fill=lowest), *inputs).attrs["verdict"] == "explained"
    assert pl.parity(reference, functools.partial(attend, fill=lowest, gain=2), *inputs).attrs["first_scope"] == "after"


def test_a_model_that_a_function_closes_over_gives_its_scopes():
    model = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.RMSNorm(8, rngs=nnx.Rngs(0)))
    other = nnx.clone(model)
    other.layers[1].epsilon = 1e-5
    found = pl.parity(model, lambda x: other(x), X).attrs
    assert (found["first_scope"], found["reference_scope"]) == ("layers.1", "layers.1")
    assert type(other.layers[1]) is nnx.RMSNorm


def test_a_pallas_kernel_on_narrow_inputs_is_held_to_fp32s_rounding():
    x = jnp.asarray(normal(0, 8, 128), jnp.bfloat16)
    right = pl.parity(jax.nn.gelu, kernel_of(jax.nn.gelu), x)
    assert right.attrs["verdict"] == "explained"
    assert "pallas_call" in said(right)
    wrong = pl.parity(jax.nn.gelu, kernel_of(functools.partial(jax.nn.gelu, approximate=False)), x)
    assert (wrong.attrs["verdict"], wrong.attrs["first_op"]) == ("unexplained", "pallas_call")


def test_the_gate_trips_and_a_result_is_saved_with_its_figure(tmp_path):
    wrong = functools.partial(net, dtype=jnp.bfloat16, eps=1e-4)
    with pytest.raises(pl.GateTripped, match=r"layers\.1\.norm"):
        pl.parity(net, wrong, X, fail_on="unexplained")
    found = pl.parity(net, wrong, X)
    last = found.iloc[-1]
    assert last.expected_gap == pytest.approx(found.attrs["gap"], rel=0.6)
    assert last.gap_without_rounding == pytest.approx(found.attrs["gap_without_rounding"], rel=0.5)
    run = found.save(tmp_path)
    assert run.table("summary").first_scope.tolist() == ["layers.1.norm"]
    assert "Gap by depth" in (run.path / "report.html").read_text()
    assert len(figures.gap_by_depth(found).axes[0].lines) == 3


def test_compare_shows_the_gap_in_fp32_and_points_here():
    found = pl.compare(functools.partial(net, eps=1e-3), X, reference=net, regimes="bf16", logits=False)
    expected = distance(net(jnp.asarray(X), eps=1e-3), net(jnp.asarray(X)))
    assert found.fp32_gap.iloc[1] == pytest.approx(expected, rel=0.01)
    assert "pl.parity(" in said(found)


def saved_run(dtype=jnp.bfloat16, **bug):
    """As another system would save it, with rows enough for its error to be a steady figure."""
    x, tensors = jnp.asarray(ROWS, dtype), {}
    for layer, (weight, bias) in enumerate(zip(WEIGHTS.astype(dtype), BIASES.astype(dtype), strict=True)):
        x = block(x, **{"weight": weight, "bias": bias, **(bug if layer == 1 else {})})
        tensors[f"after {'cba'[layer]}"] = np.asarray(x)
    return tensors


def test_saved_tensors_are_found_in_any_file_order_and_layout(tmp_path):
    from safetensors.flax import save_file

    tensors = saved_run()
    tensors = {**tensors, "after b": tensors["after b"].T[None], "noise": normal(5, 64, 8), "ids": np.arange(3)}
    np.savez(tmp_path / "run.npz", **tensors)
    save_file({name: jnp.asarray(x) for name, x in tensors.items()}, tmp_path / "run.safetensors")
    for candidate in (tensors, tmp_path / "run.npz", str(tmp_path / "run.safetensors")):
        found = pl.parity(net, candidate, ROWS, regime="bf16", fail_on="unexplained")
        assert dict(zip(found.scope, found.reference_scope, strict=True)) == {
            f"after {'cba'[layer]}": f"layers.{layer}" for layer in range(3)
        }
        assert found.attrs["gap"] == pytest.approx(distance(tensors["after a"], net(jnp.asarray(ROWS))), rel=1e-3)
        assert "matches noise" in said(found)
    stacked = pl.parity(net, {"all": np.stack(list(saved_run().values()))}, ROWS, regime="bf16")
    assert stacked.scope.tolist() == ["all[0]", "all[1]", "all[2]"]


def test_the_first_saved_tensor_that_the_regime_cannot_explain_is_named():
    exact, wrong = net(jnp.asarray(ROWS)), saved_run(gain=1.05)
    assert 2.5 < distance(wrong["after a"], exact) / distance(saved_run()["after a"], exact) < 3.5
    found = pl.parity(net, wrong, ROWS, regime="bf16").attrs
    assert (found["verdict"], found["first_scope"], found["reference_scope"]) == ("unexplained", "after b", "layers.1")
    assert math.isnan(found["gap_without_rounding"])
    widened = {name: x.astype(np.float32) for name, x in saved_run().items()}
    assert pl.parity(net, widened, ROWS, regime="fp16").attrs["first_scope"] == "after c"
    assert pl.parity(net, saved_run(jnp.float32), ROWS, regime="fp32").attrs["verdict"] == "explained"


@pytest.mark.parametrize("garbage", [normal(5, 64, 8), np.full((64, 8), np.nan), np.zeros((64, 8))])
def test_saved_tensors_that_are_too_wrong_to_be_matched_are_no_pass(garbage):
    tensors = saved_run() | {"after b": garbage, "after a": garbage}
    assert pl.parity(net, tensors, ROWS, regime="bf16").attrs["first_scope"] == "after b"


def test_a_saved_branch_that_matches_nothing_is_named_before_the_sum_that_it_spoils():
    def values(x, sign=1):
        stream = net(x)
        gate = jnp.sin(stream)
        branch = sign * 0.2 * jnp.cos(gate * 3)
        return {"gate": gate, "branch": branch, "sum": stream + branch}

    tensors = saved_run(jnp.float32) | values(jnp.asarray(ROWS), sign=-1)
    assert pl.parity(lambda x: values(x)["sum"], tensors, ROWS, regime="bf16").attrs["first_scope"] == "branch"


def test_one_saved_output_does_not_vouch_for_another_or_for_an_operation_left_out():
    def reference(x):
        return {"first": jnp.tanh(x) * 0.7, "second": net(x)}

    right = {name: np.asarray(y) for name, y in reference(jnp.asarray(ROWS)).items()}
    for first, named in [(right["first"], None), (-right["first"], "first"), (np.tanh(ROWS), "first")]:
        assert pl.parity(reference, right | {"first": first}, ROWS, regime="bf16").attrs["first_scope"] == named


@pytest.mark.parametrize(
    ("candidate", "options", "words"),
    [
        ({"y": X}, {}, "meant to run in"),
        (X, {"regime": "bf16"}, "in a mapping or a file"),
        ("absent.npz", {"regime": "bf16"}, "no file"),
        ({"y": np.arange(3)}, {"regime": "bf16"}, "no tensor of floats"),
        ({"y": normal(0, 5, 7)}, {"regime": "bf16"}, "No saved tensor matches"),
        (net, {"fail_on": "broken"}, "unexplained"),
    ],
)
def test_bad_input_is_refused(candidate, options, words):
    with pytest.raises(pl.InputError, match=words):
        pl.parity(net, candidate, X, **options)
