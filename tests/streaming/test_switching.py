"""Blocks that share one switched program compute what each would by itself."""

import functools

import numpy as np
import pytest

import precision_lab as pl
from precision_lab.devices.compiler import get_backend
from precision_lab.models.loader import open_checkpoint
from precision_lab.models.staged import Stream, read_weights
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.switching import Switch

CASES = {
    "weights alone": ("llama", "int4", "bf16", ["layers.{0,2}.attention.v", "layers.{1,2}.mlp.down"]),
    "biases, in fused kernels": ("gpt2", {"base": "fp8", "fused": True}, "fp32", ["layers.0.mlp.up", "layers.1.*.q"]),
    "experts": ("mixtral", "int8", "fp32", ["layers.0.mlp.experts.up", "layers.1.attention.k"]),
}


@pytest.mark.heavy
@pytest.mark.parametrize(("family", "base", "wide", "scopes"), CASES.values(), ids=CASES)
def test_a_switched_block_gives_the_bits_of_a_plain_one(family, base, wide, scopes, copy_checkpoint):
    model, rules = open_checkpoint(str(copy_checkpoint(family))), [pl.Rule(scope=s, format=wide) for s in scopes]
    regime, programs = pl.get_regime(base).model_copy(update={"rules": tuple(rules)}), Programs(model, get_backend())
    switch, positions = Switch.of(regime, programs.sites), np.arange(16, dtype=np.int32)[None]
    hidden = np.random.default_rng(0).standard_normal((1, 16, model.head.width), np.float32)
    stream, stage = Stream(positions, positions, hidden), model.stages[1]
    weights, flags = read_weights(model, stage), switch.flags(regime, programs.sites_of(stage.scope), stage.scope)

    @programs.backend.jit
    def switched(flags, weights, stream):
        return programs.run_stage(stage, switch.narrow, weights, stream, switch.by(flags, stage.scope)).hidden

    plain = programs.backend.jit(functools.partial(programs.run_stage, stage, regime))(weights, stream).hidden
    np.testing.assert_array_equal(np.float32(switched(flags, weights, stream)), np.float32(plain))
    assert sum(flags.values()) == 1
    assert (np.float32(switched(dict.fromkeys(flags, False), weights, stream)) != np.float32(plain)).any()


def test_blocks_that_all_differ_share_one_program(tiny):
    _, base, wide, scopes = CASES["weights alone"]
    model = open_checkpoint(str(tiny))
    programs = Programs(model, get_backend())
    regime = pl.get_regime({"base": base, "rules": [{"scope": scope, "format": wide} for scope in scopes]})
    blocks = [programs.stage(stage, regime) for stage in model.stages if stage.kind == "block"]
    assert len(programs._compiled) == 1
    wide_layers = [[scope for scope, is_wide in block.args[-1].items() if is_wide] for block in blocks]
    assert wide_layers == [["attention.v"], ["mlp.down"], ["attention.v", "mlp.down"]]
