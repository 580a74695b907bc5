"""FP32's product from three BF16 passes, against NumPy's float64."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import precision_lab as pl
from precision_lab.devices import product_canaries
from precision_lab.devices.compiler import get_backend
from precision_lab.devices.products import Products
from precision_lab.models.flax.layers import project
from precision_lab.numerics import three_pass
from precision_lab.transforms.autocast import walker_for
from precision_lab.transforms.three_pass import in_three_passes

BF16 = ml_dtypes.bfloat16
RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((2, 3, 40), np.float32), RNG.standard_normal((5, 40)).astype(BF16)


def multiply(x, weight, run=None):
    return np.asarray(pl.jit(lambda x, weight: three_pass.three_pass_product(x, weight, run))(x, weight))


def test_no_bit_of_any_normal_value_is_lost():
    """Each exponent has a row. In the lowest, the small terms would be subnormal. The highest would round to inf."""
    fractions = np.append(RNG.integers(2**23, size=38), [1, 2**23 - 1])
    x = (np.arange(1, 255)[:, None] << 23 | fractions).astype(np.uint32).view(np.float32)
    x[:, ::2] *= -1
    assert_array_equal(multiply(x, np.eye(40, dtype=BF16)), x)


@pytest.mark.parametrize("run", [None, 8, 16])
def test_sums_and_non_finite_values_are_fp32s(run):
    x, weight = X.copy(), W.copy()
    x[0, 0, 3], x[0, 1, 30], x[1, 0, 20] = np.inf, np.uint32(0x7F800001).view(np.float32), 1  # a NaN in its last bit
    weight[0, 20], weight[1, 3] = -np.inf, 0
    with np.errstate(invalid="ignore"):
        expected = (x.astype(np.float64)[..., None, :] * weight.astype(np.float64)).sum(-1)
    assert_allclose(multiply(x, weight, run), expected, rtol=0, atol=3e-6)


def test_both_passes_of_a_gradient_are_left_alone():
    def passes(products):
        regime = pl.get_regime("fp32")
        walker = walker_for(regime).through(in_three_passes(regime, products))
        y, pullback = jax.vjp(lambda *args: walker.call(lambda weight, x: project(x, weight), *args), W, X)
        return y, *pullback(y)

    found, expected = (pl.jit(passes, static_argnums=0)(Products(three_pass=wanted)) for wanted in (True, False))
    jax.tree.map(assert_array_equal, found, expected)


def truncating_pass(x, weight):
    """An accumulator that is rounded toward zero after every 16 products."""

    def add(total, operands):
        part = jnp.matmul(operands[0], operands[1].T, precision="highest")
        rounded = total + part
        lost = (total - (rounded - (rounded - total))) + (part - (rounded - total))
        return jnp.where(lost * rounded < 0, jnp.nextafter(rounded, 0), rounded), None

    steps = [each.astype(jnp.float32).reshape(len(each), -1, 16).swapaxes(0, 1) for each in (x, weight)]
    return jax.lax.scan(add, jnp.zeros((len(x), len(weight))), steps)[0]


def test_a_truncating_accumulator_fails_the_canary(monkeypatch):
    monkeypatch.setattr(three_pass, "_one_pass", truncating_pass)
    monkeypatch.setattr(product_canaries, "RUNS", [None])
    trial = product_canaries.try_three_pass(get_backend())
    assert not trial.passed and float(trial.evidence.split()[3]) > 3e-6, trial.evidence  # a bias, which adds up


def test_a_dropped_term_fails_the_canary_and_then_insisting_is_refused(monkeypatch, refusal):
    split = three_pass.split
    monkeypatch.setattr(three_pass, "split", lambda x: [*split(x)[:2], jnp.zeros(x.shape, BF16)])
    monkeypatch.setattr(product_canaries, "RUNS", [256])
    assert "cannot honour three_pass=true" in refusal("run", "exp=kl_vs_fp32", "three_pass=true")


@pytest.mark.slow
def test_a_run_says_that_it_took_three_passes_and_finds_the_same(cli, copy_checkpoint, tmp_path):
    file = copy_checkpoint() / "model.safetensors"
    save_file({name: tensor.astype(BF16) for name, tensor in load_file(file).items()}, file)
    keys = f"model={file.parent}", "regimes=fp64", "seq_len=16", "max_tokens=64", "sweep.three_pass=[true,false]"
    status, printed = cli("run", "exp=kl_vs_fp32", *keys)
    pages = "".join(page.read_text() for page in tmp_path.glob("results/*/report.html"))
    assert (status, pages.count("took three BF16 passes")) == (0, 1), printed
    runs = {run.manifest["products"]["three_pass"]: run for run in pl.load_results("results")}
    from_fp64 = {key: run.summary.kl_mean[1] for key, run in runs.items()}
    assert 0 < from_fp64[True] < 4 * from_fp64[False] and from_fp64[True] != from_fp64[False]
    assert "FP32's products differ" in cli("report", *(run.path for run in runs.values()))[1]
