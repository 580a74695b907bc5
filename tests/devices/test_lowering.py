"""What a GPU's and a TPU's compiler are handed. Nothing here compiles for either, or runs on one."""

import re
from collections import Counter
from dataclasses import replace

import jax
import pytest

import precision_lab as pl
from precision_lab.devices.compiler import get_backend
from precision_lab.devices.products import Products
from precision_lab.studies.throughput.workloads import Workloads, model_of

PRODUCT = re.compile(r"dot_general .*?(?:precision = \[(.*?)\])? : \(tensor<[\dx]*(\w+)>, tensor<[\dx]*(\w+)>\)")
NARROW_SUM = re.compile(r"stablehlo\.reduce\(.*applies stablehlo\.add .*f16>\)")
PRODUCTS = {"block": 9, "head": 1, "step": 30}  # seven linear layers and attention's two; three times all ten


@pytest.fixture(scope="module")
def workloads():
    return Workloads(model_of(vocabulary=64, width=16, layers=1, heads=2, seq_len=8), get_backend(), 2, 8)


def lowered(workloads, program, regime, platform):
    jitted, args = getattr(workloads, program)(pl.get_regime(regime))
    return jax.export.export(jitted, platforms=[platform])(*args).mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("program", PRODUCTS)
@pytest.mark.parametrize(
    ("regime", "dtype", "precision"),
    [
        ("fp32", "f32", "HIGHEST, HIGHEST"),
        ("bf16", "bf16", "HIGHEST, HIGHEST"),
        ("fp16_scaled", "f16", "HIGHEST, HIGHEST"),
        ("device_default", "f32", ""),
    ],
)
@pytest.mark.heavy
def test_every_product_has_the_regimes_operands_and_precision(workloads, program, regime, dtype, precision, platform):
    text = lowered(workloads, program, regime, platform)
    assert Counter(PRODUCT.findall(text)) == {(precision, dtype, dtype): PRODUCTS[program]}
    assert not NARROW_SUM.search(text)


@pytest.mark.heavy
def test_a_device_with_fp8_products_is_handed_fp8_in_both_passes(workloads):
    backend = replace(workloads.backend, products=Products(native_fp8=True))
    with backend.activate():
        text = lowered(replace(workloads, backend=backend), "step", "fp8", "cuda")
    operands = {("f8E4M3FN", "f8E4M3FN"): 7, ("f8E5M2", "f8E4M3FN"): 14, ("bf16", "bf16"): 9}
    assert Counter(PRODUCT.findall(text)) == {("HIGHEST, HIGHEST", *pair): count for pair, count in operands.items()}
    assert len(re.findall(r"dot_general .*f8E4M3FN>\) -> tensor<[\dx]*f32>", text)) == 21


@pytest.mark.parametrize(
    ("regime", "stored", "expected"),
    [
        ("fp32", "bfloat16", {"bf16": 21, "f32": 2}),  # attention's products have no weights
        ("fp32", "float16", {"f32": 9}),
        ("device_default", "bfloat16", {"f32": 9}),
        ("tf32", "bfloat16", {"f32": 9}),
        ({"base": "fp32", "recipe": "fp8"}, "bfloat16", {"f32": 9}),
        ("fp64", "bfloat16", {"f64": 9}),
    ],
    ids=str,
)
@pytest.mark.heavy
def test_three_passes_are_for_true_fp32_on_bf16_weights(workloads, regime, stored, expected):
    backend, regime = replace(workloads.backend, products=Products(three_pass=True)), pl.get_regime(regime)
    jitted, (weights, stream) = replace(workloads, backend=backend).block(regime)
    with jax.enable_x64(regime.needs_x64):
        weights = {key: jax.ShapeDtypeStruct(weight.shape, jax.numpy.dtype(stored)) for key, weight in weights.items()}
        text = jax.export.export(jitted, platforms=["cuda"])(weights, stream).mlir_module()
    assert Counter(dtype for _, dtype, _ in PRODUCT.findall(text)) == expected


def test_a_sum_in_16_bits_would_be_seen():
    narrow_sum = jax.jit(lambda x: jax.lax.reduce_sum(x, [0]))
    exported = jax.export.export(narrow_sum, platforms=["cuda"])(jax.ShapeDtypeStruct((8,), "float16"))
    assert NARROW_SUM.search(exported.mlir_module())
