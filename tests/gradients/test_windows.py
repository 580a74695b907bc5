"""Windows of loss scales, held against backward passes that are run by hand."""

import copy
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import precision_lab as pl

pytestmark = pytest.mark.usefixtures("quick_compilation")

EYE, POINTS = np.eye(2, dtype=np.float32), np.float32([[1, 2], [1e-4, 1e-4]])


def window(loss, *args, fmt="fp16", **keys):
    table = pl.gradient_underflow(loss, *args, **{"formats": fmt, "regimes": fmt, "table": "windows"} | keys)
    return table.iloc[0], table.findings[0]


def by_hand(loss, *args, scale=1.0):
    scaled = jax.grad(lambda *args: scale * loss(*args).astype("float32"))
    return np.float64(scaled(*(jnp.asarray(x, "float16") for x in args))) / scale


def line_of(fn, words):
    lines, first = inspect.getsourcelines(fn)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if words in line)}"


def distance(w, x):
    y = x @ w
    lengths = jnp.sqrt((y**2).sum(-1))
    return lengths.mean()


@pytest.mark.heavy
@pytest.mark.parametrize("regimes", ["fp16", [], "fp16_amp"])
def test_a_gradient_that_no_scale_makes_finite_has_no_window_and_its_line_is_named(regimes):
    assert not np.isfinite(by_hand(distance, EYE, POINTS)).all()
    row, said = window(distance, EYE, POINTS, regimes=regimes)
    if regimes == "fp16_amp":  # which squares in FP32
        assert row.usable
        return
    assert (row.usable, row.fault, row.phase) == (False, "nonfinite", "backward")
    assert row.lines == line_of(distance, "sqrt") and row.lines in said


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "role"), [("loss", None), ("norm", None), ("", "loss")])
def test_only_a_declared_role_earns_a_window(name, role):
    def loss(w, x):
        y = x @ w
        with pl.scope(name, role=role):  # the cast keeps it from following the dtype of its arguments
            return jnp.sqrt((y.astype("float32") ** 2).sum(-1)).mean()

    assert window(loss, EYE, POINTS)[0].usable == (role is not None)


@pytest.mark.heavy
def test_cotangents_that_no_histogram_sees_narrow_both_ends():
    def loss(w, x):
        return ((w * x * 2.0**10) * 2.0**-10 * 2.0**-6 * 2.0**6).sum()

    w, x = np.float32([0.5, 0.25]), np.float32([1, 1])
    sound = [2.0**k for k in range(-30, 30) if (abs(by_hand(loss, w, x, scale=2.0**k) - 1) < 0.5).all()]
    row, _ = window(loss, w, x)
    assert (row.min_loss_scale, row.max_loss_scale) == (sound[0], sound[-1])
    assert row.predicted_min_loss_scale < sound[0] and sound[-1] < row.predicted_max_loss_scale


@pytest.mark.heavy
def test_a_gradient_that_the_forward_pass_erases_has_no_window():
    def loss(w, x):
        return (w * x**2).sum()

    args = np.ones(2, np.float32), np.float32([1e-4, 1e-4])
    assert not by_hand(loss, *args, scale=2.0**15).any()
    row, _ = window(loss, *args)
    assert (row.usable, row.fault, row.lost_share) == (False, "vanishing", 1)


@pytest.mark.heavy
def test_kinks_and_a_bias_that_has_no_gradient_leave_bf16_its_window():
    def loss(params, x):
        h = jax.nn.relu(jnp.tanh(x) @ params["w"])
        return -jax.nn.log_softmax(h @ params["v"] + params["shift"])[:, 0].mean()

    rng = np.random.default_rng(0)
    w, v, x = (rng.standard_normal(shape, np.float32) for shape in [(64, 512), (512, 2), (4, 64)])
    row, _ = window(loss, {"w": w / 8, "v": v / 32, "shift": np.float32(0.3)}, x, fmt="bf16")
    assert row.min_loss_scale < 1 < row.max_loss_scale


@pytest.mark.heavy
@pytest.mark.parametrize("widens", [False, True])
def test_as_written_is_the_loss_with_its_own_casts(widens):
    def loss(w, x):
        return jnp.sqrt(((x @ w).astype("float32" if widens else x.dtype) ** 2).sum(-1)).mean()

    table = pl.gradient_underflow(loss, *map(np.float16, (EYE, POINTS)), regimes="as_written", loss_scales=1)
    assert set(table.format) == {"fp16"}
    assert table.usable.all() == np.isfinite(by_hand(loss, EYE, POINTS)).all() == widens


@pytest.mark.heavy
def test_the_reference_does_not_share_what_the_functions_own_casts_lose():
    def loss(w, x):
        return 1e-9 * (x.astype("float16") @ w.astype("float16")).astype("float32").sum()

    rows = pl.gradient_underflow(loss, EYE, EYE, regimes="as_written", loss_scales=[1, 2**16]).query("kind == 'weight'")
    assert rows.realised_to_zero_fraction.tolist() == [1, 0] and (rows.min_loss_scale > 1).all()


@pytest.mark.heavy
def test_an_epsilon_that_was_zero_before_tracing_is_no_fault_of_the_reference():
    def loss(w, x):
        return jnp.sqrt((x @ w).astype("float16") + 1e-9).sum()

    assert not np.isfinite(by_hand(loss, EYE, EYE)).all()
    assert window(loss, EYE, EYE, regimes="as_written")[0].fault == "nonfinite"


@pytest.mark.heavy
def test_a_format_that_has_no_preset_is_tried_too():
    row, _ = window(lambda w, x: 1e-3 * (x @ w).sum(), 300 * EYE, 300 * EYE, fmt="e5m2", regimes=[])
    assert (row.usable, row.phase, row.tried_in) == (False, "forward", "e5m2 products")


@pytest.fixture
def odds():
    torch = pytest.importorskip("torch")

    class Odds(torch.nn.Linear):
        def forward(self, x):
            p = super().forward(x).sigmoid()
            misses = torch.log1p(-p.clamp(max=0.9999))
            return misses.sum(-1).exp().mean()

    torch.manual_seed(0)
    return Odds(4, 3), 20 * torch.randn(8, 4)


@pytest.mark.torch
@pytest.mark.parametrize("regime", ["bf16_fused", "as_written"])
def test_a_module_whose_own_backward_pass_is_nan_has_no_window(odds, regime):
    module, x = odds
    narrow = copy.deepcopy(module).bfloat16()
    narrow(x.bfloat16()).backward()
    assert narrow.weight.grad.isnan().any()
    given = (narrow, x.bfloat16()) if regime == "as_written" else (module, x)
    row, _ = window(*given, fmt="bf16", regimes=regime)
    assert (row.usable, row.phase) == (False, "backward")
    # As written, the bound is 1 before it is traced, so that no trial confirms a line.
    assert row.lines == ("" if regime == "as_written" else line_of(type(module).forward, "log1p"))


@pytest.mark.torch
def test_autocast_is_the_witness_of_amp(odds):
    """On a CPU, autocast leaves a product's result in BF16 for what follows, where the regime widens it."""
    row, _ = window(*odds, fmt="bf16", regimes="bf16_amp")
    assert (row.usable, row.max_pass) == (False, "the module under torch.autocast in bf16")
