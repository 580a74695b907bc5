"""The canaries pass on whatever device JAX has, and fail on the faults that they are there for."""

import dataclasses
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

import precision_lab as pl
from precision_lab.devices import compiler
from precision_lab.devices.canaries import accelerator_canaries, fusion_canaries, library_canaries, matmul_canaries
from precision_lab.devices.contraction import jit_with
from precision_lab.numerics.formats import BF16, FP16, FP32


def wide(*arrays):
    return [x.astype(jnp.float32) for x in arrays]


def contracted(x, y):
    x, y = wide(x, y)
    return x * x - y


def split_sum(a, b):
    parts = [
        jnp.matmul(rows, columns, precision="highest")
        for rows, columns in zip(jnp.split(a, 4, axis=1), jnp.split(b, 4), strict=True)
    ]
    return sum(wide(*parts))


def fused_bias(a, b, bias):
    return jnp.matmul(*wide(a, b), precision="highest") + bias


def fused_scale(a, b):
    return (jnp.matmul(*wide(a, b), precision="highest") * 1.5).astype(a.dtype)


@pytest.mark.parametrize("fmt", [FP32, BF16, FP16], ids=str)
def test_this_device_passes_every_canary(fmt):
    options = compiler.get_backend().options
    results = [canary.run(options) for canary in [*accelerator_canaries(fmt), *matmul_canaries(fmt)]]
    assert [result for result in results if not result["passed"]] == []


@pytest.mark.parametrize("fmt", [BF16, FP16], ids=str)
def test_each_accelerator_canary_catches_its_fault(fmt):
    canaries, options = [*fusion_canaries(fmt), *library_canaries(fmt)], compiler.get_backend().options
    for canary, fault in zip(canaries, [contracted, split_sum, fused_bias, fused_scale], strict=True):
        assert not dataclasses.replace(canary, program=fault).run(options)["passed"], canary.name


def test_jax_knows_every_option_that_a_gpu_may_be_given():
    for options in compiler.candidates("gpu"):
        jit_with(options, abs).lower(1.0).compile()


def test_a_gpu_gets_the_first_options_under_which_its_matmuls_pass(monkeypatch):
    def run_family(device, options, family, fmt):
        has_cublas = dict(options).get("xla_gpu_cublas_fallback", True)
        names = [canary.name for canary in family(fmt)]
        result = {"format": fmt.name, "got": "0", "expected": "1"}
        return [result | {"name": name, "passed": not (has_cublas and "partial sums" in name)} for name in names]

    monkeypatch.setattr(compiler, "_run_family", run_family)
    choose = compiler.strict_options.__wrapped__
    assert choose(SimpleNamespace(platform="gpu"))["xla_gpu_cublas_fallback"] is False
    with pytest.raises(pl.InputError, match=r"cannot be made to keep its roundings on v9.*partial sums"):
        choose(SimpleNamespace(platform="tpu", device_kind="v9"))
