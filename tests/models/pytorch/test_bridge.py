"""PyTorch modules in the public functions."""

import copy
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import precision_lab as pl

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("quick_compilation")]


@pytest.fixture
def tokens(torch):
    return torch.randint(12, (3, 5))


def relative_error(found, expected):
    return float((found.float() - expected).detach().norm() / expected.detach().norm())


def test_from_torch_gives_a_pure_function_of_the_parameters(torch, modules, tokens):
    model, others = modules.Tagger().eval(), torch.randint(12, (3, 5))
    fn, params = pl.from_torch(model, tokens, labels=tokens, temperature=2.0)
    assert list(params) == [name for name, _ in model.named_parameters()]  # the tied weight once, and no buffer

    model.embed.weight.data *= 2
    changed = params | {"embed.weight": params["embed.weight"] * 2}
    found = jax.jit(lambda params, x, y: fn(params, x, labels=y))(changed, others.numpy(), tokens.numpy())
    expected = model(others, labels=tokens, temperature=2.0)
    assert set(found) == {"logits", "loss"}
    np.testing.assert_allclose(found["logits"], expected.logits.detach(), atol=1e-4)
    np.testing.assert_allclose(found["loss"], expected.loss.item(), rtol=1e-5)

    for args, kwargs, message in [
        ([tokens[:2]], {"labels": tokens}, r"argument 1 of shape \(3, 5\), not \(2, 5\)"),
        ([tokens], {}, "argument labels, which this call lacks"),
        ([tokens], {"labels": tokens, "temperature": 3.0}, "not exported with this argument temperature"),
    ]:
        with pytest.raises(pl.InputError, match=message):
            fn(params, *args, **kwargs)


def test_scopes_are_module_paths_with_the_roles_of_the_flax_families(modules):
    model, inputs = modules.neox()
    table = pl.explain(model, **inputs, regime="bf16")
    assert table.attrs["pytorch_distance"] < 1e-3
    assert set(table.scope) <= {path for path, _ in model.named_modules()}
    found = set(zip(table.scope.str.removeprefix("gpt_neox."), table.roles, table.format, strict=True))
    assert found >= {
        ("rotary_emb", "positions", "fp32"),
        ("layers.0", "residual", "bf16"),
        ("layers.0.input_layernorm", "norm", "fp32"),
        ("layers.0.attention", "scores matmul", "bf16"),
        ("layers.0.attention", "softmax", "fp32"),
        ("layers.0.attention", "matmul", "bf16"),
        ("layers.0.mlp.act", "activation", "bf16"),
        ("layers.0.mlp.dense_4h_to_h", "linear matmul", "bf16"),
    }
    assert table.roles.iloc[-1] == "head linear matmul"
    assert set(table.format[table.scope.str.endswith("rotary_emb")]) == {"fp32"}


@pytest.mark.parametrize("product", ["matmul", "mm"])
def test_scores_are_known_however_their_product_is_spelt(torch, modules, product):
    model = modules.Step(lambda x: torch.softmax(getattr(torch, product)(x, x.T) / 2, -1))
    table = pl.explain(model, torch.ones(4, 8), regime="bf16")
    assert "scores" in table.roles[table.op == "dot_general"].item()


@pytest.mark.parametrize("name", ["head", "Head", "LM_head"])
def test_a_head_is_known_in_any_letter_case(torch, name):
    model = torch.nn.Sequential()
    model.add_module(name, torch.nn.Linear(8, 8))
    table = pl.explain(model, torch.ones(2, 8), regime="bf16")
    assert table.roles[table.op == "dot_general"].item() == "head linear matmul"


def test_fused_presets_round_where_pytorch_does(torch, modules):
    """Two kernels in one module stay two, a scalar stays in FP32, and a sum is rounded."""
    functional, x = torch.nn.functional, torch.randn(64, 16).half()
    model = modules.Step(lambda x: functional.silu(functional.softplus(x * 1.0007)).sum(-1) * 300.1)
    fn, params = pl.from_torch(model, x)
    found = pl.jit(pl.autocast(fn, "fp16_fused"))(params, x.numpy())
    np.testing.assert_array_equal(found, model(x).float())


def test_attention_overflows_only_where_it_is_written_out(torch, modules):
    x = 300 * torch.ones(1, 1, 3, 4)
    fused = modules.Step(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    eager = modules.Step(lambda x: (x @ x.mT / 2).softmax(-1) @ x)
    for model, is_finite in [(fused, True), (eager, False)]:
        assert model(x.half()).isfinite().all() == is_finite
        assert list(pl.compare(model, x, regimes=["fp16", "fp16_fused"]).nonfinite == 0) == [True, False, is_finite]


def test_an_audit_names_the_module_and_leaves_it_as_it_was(torch, modules, tokens):
    model = modules.Tagger(gain=1000.0).bfloat16()  # in training mode, in which BatchNorm updates its buffers
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = pl.audit(model, tokens, regime="fp16_fused").attrs
    pl.apply_to_torch(model, "fp16", tokens)(tokens)
    assert (found["verdict"], found["first_scope"]) == ("broken", "mlp")
    assert 0 <= found["pytorch_distance"] < 1e-5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(part.training and not part._forward_hooks for part in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_norm_that_overflows_once_the_module_is_cast_does_not_pass_for_safe(torch, modules):
    model, x = torch.nn.Sequential(modules.ScaleNorm(), torch.nn.Linear(4, 4)), 300 * torch.randn(4, 4)
    assert relative_error(copy.deepcopy(model).half()(x.half()), model(x)) > 0.1
    found = pl.audit(model, x, regime="fp16_fused").attrs
    assert (found["verdict"], found["first_scope"], found["cause"]) == ("broken", "0", "zeroes")
    assert "after .to(torch.float16)" in found["reason"]


def test_as_written_is_the_module_in_its_own_dtypes(modules, tokens):
    model = modules.Tagger().eval().bfloat16()
    real = relative_error(model.encode(tokens), copy.deepcopy(model).float().encode(tokens))
    row = pl.compare(model.encode, tokens, regimes="as_written").iloc[1]
    assert row.relative_error == pytest.approx(real, rel=0.1)
    assert not row.reason


def test_underflow_is_that_of_pytorchs_gradients(torch, modules, tokens):
    model, scale = modules.Tagger().eval(), 2.0**-18
    model.mlp.up.requires_grad_(False)
    own = pl.gradient_underflow(model, tokens, labels=tokens, formats="fp16", regimes=[], loss_scales=[scale])
    model(tokens, labels=tokens).loss.backward()
    gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    lost = ((gradients * scale).half() == 0)[gradients != 0].double().mean().item()
    assert 0.1 < lost < 0.9
    assert own.set_index("kind").to_zero_fraction["weight"] == pytest.approx(lost)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_take_their_options(torch):
    x = torch.randn(5, 2, 4)
    for model, state in [
        (torch.nn.GRU(4, 6, 2, bias=False, bidirectional=True), torch.randn(4, 2, 6)),
        (torch.nn.LSTM(4, 6, proj_size=3), (torch.randn(1, 2, 3), torch.randn(1, 2, 6))),
    ]:
        fn, params = pl.from_torch(model, x, state)
        for found, expected in zip(*map(jax.tree.leaves, (fn(params, x, state), model(x, state))), strict=True):
            np.testing.assert_allclose(found, expected.detach(), atol=1e-6)


def test_a_stock_encoder_is_measured_on_its_padding_too(torch, modules):
    """For inference PyTorch would take a path that returns zeros there."""
    model, x = modules.encoder().eval(), torch.randn(2, 5, 4)
    options = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    fn, params = pl.from_torch(model, x, **options)
    np.testing.assert_allclose(pl.jit(lambda p: fn(p, x, **options))(params), model(x, **options).detach(), atol=1e-5)


def test_no_gradient_flows_through_no_grad(torch, modules):
    model = modules.Around(lambda layer, x: torch.no_grad()(layer.forward)(x) * layer(x))
    x = torch.randn(3, 4)
    with torch.inference_mode():
        fn, params = pl.from_torch(model, x)
    found = pl.jit(jax.grad(lambda params: fn(params, x).sum()))(params)
    model(x).sum().backward()
    for path, parameter in model.named_parameters():
        np.testing.assert_allclose(found[path], parameter.grad, atol=1e-5)


def test_an_autocast_region_runs_as_written(torch, modules):
    model, x = modules.in_autocast("cpu"), torch.randn(16, 4)
    found = pl.compare(model, x, regimes="as_written").relative_error[1]
    assert found == pytest.approx(relative_error(model(x), model.second(model.first(x))), rel=0.01)


def test_a_narrow_modules_reference_has_none_of_its_casts(torch, modules):
    """Neither those that spell out its own dtype, nor those of autocast."""
    region, x = modules.in_autocast("cpu").step, torch.randn(16, 4)
    model = modules.Around(lambda layer, x: region(layer, x.half()).to(torch.float16)).half()
    wide = copy.deepcopy(model).float()
    found = pl.compare(model, x, regimes="as_written").relative_error[1]
    assert found == pytest.approx(relative_error(model(x), wide.second(wide.first(x))), rel=0.01)


def test_the_manuals_example_runs(torch):
    page = (Path(__file__).parents[3] / "docs/pytorch.md").read_text()
    exec("\n".join(re.findall(r"^```python torch\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), names := {})
    assert [names["found"][key] for key in ("verdict", "first_scope", "first_op")] == ["broken", "1", "exp"]
    assert list(map(str, names["fix"].rules)) == ["1 → fp32"]
    assert names["model"].half()(names["x"].half()).isnan().any()
    assert names["fixed"](names["x"]).isfinite().all()
