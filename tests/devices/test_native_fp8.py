"""FP8 operands handed to the device, against emulation. A CPU runs this code, but widens them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import precision_lab as pl
from precision_lab.devices import product_canaries
from precision_lab.devices.compiler import get_backend
from precision_lab.devices.products import Products

pytestmark = pytest.mark.usefixtures("quick_compilation")
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Another device may have FP8 kernels")

SIZES = {"w": 2, "t": 3, "i": 32, "o": 16, "h": 4}


def passes(spec, recipe, *, native, poison=1):
    """The result and both gradients of an einsum whose windows, `w`, need different scales."""

    def drawn(letters):
        x = rng.standard_normal([SIZES[letter] for letter in letters], np.float32)
        return (
            x * np.float32([1, 0.01]).reshape([2 if letter == "w" else 1 for letter in letters])
            if "w" in letters
            else x
        )

    def both(weight, x, g):
        regime = {"base": "fp32", "rules": [{"role": "matmul", "recipe": recipe}]}
        y, pullback = jax.vjp(pl.autocast(lambda *operands: jnp.einsum(spec, *operands), regime), weight, x)
        return y, *pullback(g)

    rng, backend = np.random.default_rng(0), replace(get_backend("cpu"), products=Products(native_fp8=native))
    arrays = list(map(drawn, spec.replace("->", ",").split(",")))
    arrays[2].flat[0] *= poison
    with backend.activate():
        lowered = backend.jit(both).lower(*arrays)
        return lowered.compile()(*arrays), "f8E4M3FN" in lowered.as_text()


@pytest.mark.parametrize(
    ("spec", "recipe", "poison"),
    [
        ("oi,wti->wto", "fp8", 1),
        ("oi,wti->wto", "fp8", np.inf),  # which must reach the gradients, or a loss scale would never fall
        ("hio,wthi->owt", "fp8_unscaled", 1),
        ("wohi,wthi->whot", "fp8", 1),
    ],
)
@pytest.mark.heavy
def test_all_three_products_are_emulations(spec, recipe, poison):
    (found, has_fp8), (expected, emulation_has_fp8) = (
        passes(spec, recipe, native=n, poison=poison) for n in (True, False)
    )
    assert (has_fp8, emulation_has_fp8) == (True, False)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6 * np.nan_to_num(abs(theirs)).max())
    assert np.isfinite(found[1]).all() == (poison == 1)


def test_a_regime_is_native_only_if_every_recipe_in_it_has_a_kernel():
    def is_native(**fields):
        return not pl.get_regime({"base": "bf16", **fields}).is_emulated_with(native_fp8=True)

    recipes = ["fp8", "fp8_unscaled", "e4m3", "e5m2", "fp8_block", "mxfp8", "nvfp4"]
    assert [recipe for recipe in recipes if is_native(recipe=recipe)] == recipes[:3]
    assert not is_native(recipe="fp8", accumulator="fp64")
    for rule in ({"role": "kv_cache"}, {"scope": "layers", "operands": "weights"}):
        assert not is_native(recipe="fp8", rules=[{"recipe": "fp8", **rule}])


@on_a_cpu
def test_a_cpu_has_no_fp8_products(refusal):
    assert "call no FP8 kernel" in refusal("run", "exp=throughput", "regimes=fp8", "native_fp8=true")


@on_a_cpu
@pytest.mark.slow
def test_the_canary_fails_a_product_that_is_one_percent_off(monkeypatch):
    exact = product_canaries.fp8_product
    monkeypatch.setattr(product_canaries, "count_fp8_kernels", lambda text: 2)
    monkeypatch.setattr(product_canaries, "fp8_product", lambda *factors: 0.99 * exact(*factors))
    trial = product_canaries.try_fp8(get_backend())
    assert not trial.passed and "1.0e-02 from emulation" in trial.evidence


@pytest.mark.slow
def test_a_run_with_fp8_kernels_says_native_everywhere(cli, tiny, monkeypatch):
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(product_canaries, "count_fp8_kernels", lambda text: 2)
    elif not (trial := product_canaries.try_fp8(get_backend())).passed:
        pytest.skip(trial.evidence)
    keys = f"model={tiny}", "regimes=fp8,mxfp8", "seq_len=16", "max_tokens=128", "sweep.native_fp8=[true,false]"
    status, printed = cli("run", "exp=kl_vs_fp32", *keys)
    assert (status, printed.count("Emulated: mxfp8."), printed.count("Emulated: fp8, mxfp8.")) == (0, 1, 1), printed
    emulated, native = sorted(pl.load_results("results"), key=lambda run: run.manifest["products"]["native_fp8"])
    assert native.manifest["execution"] == {"fp32": "native", "fp8": "native", "mxfp8": "emulated"}
    assert [run.summary.emulated.tolist() for run in (native, emulated)] == [[False, False, True], [False, True, True]]
    assert emulated.summary.kl_mean_low[1] < native.summary.kl_mean[1] < emulated.summary.kl_mean_high[1]
