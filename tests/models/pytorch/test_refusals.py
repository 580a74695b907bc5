"""What the bridge cannot measure rightly is refused, with its name, its module and the way out."""

import copy
import threading

import pytest

import precision_lab as pl

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("quick_compilation")]

REFUSED = {
    "lambda x: torch.linalg.det(x)": r"does not cover aten\..*det.*, in the module 1\. Write that step",
    "lambda x: x[x > 0]": "aten.index.Tensor where .* depends on the data, in the module 1",
    "lambda x: x if x.sum() > 0 else -x": r"Sequential in the module 1, at torch_modules.py:\d+ .*torch.where",
    "lambda x: x + torch.randn_like(x)": "aten.randn_like.*in the module 1. It draws random numbers",
    "lambda x: torch.dropout(x, 0.5, True)": r"aten.dropout.*Call eval\(\)",
    "lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)": r"dropout.*Call eval\(\)",
    "lambda x: x @ torch.ones(3)": "Sequential fails on these inputs in PyTorch itself: RuntimeError: size mismatch",
    "lambda x: 'done'": "returns no tensor",
    "lambda x: x * (1.001 if torch.compiler.is_exporting() else 1)": "not give PyTorch's own FP32 output.*is 0.001",
}


@pytest.mark.parametrize(("step", "message"), REFUSED.items())
def test_what_cannot_be_bridged_is_refused_by_name(torch, modules, step, message, capsys):
    with pytest.raises(pl.InputError, match=message):
        pl.compare(modules.after_a_layer(eval(step, {"torch": torch})), torch.randn(4, 4))
    assert "def forward" not in capsys.readouterr().err


def test_a_call_that_would_measure_something_else_is_refused(torch, modules):
    model, tokens = modules.Tagger().eval(), torch.randint(12, (3, 5))
    with pytest.raises(pl.InputError, match="regime= is no option"):
        pl.compare(model, tokens, regime="fp8")
    with pytest.raises(pl.InputError, match="takes its module first"):
        pl.compare(lambda x: model(x), tokens)
    with pytest.raises(pl.InputError, match="no values yet"):
        pl.compare(copy.deepcopy(model).to("meta"), tokens)
    with pytest.raises(pl.InputError, match="must return one float"):
        pl.gradient_underflow(model, tokens)
    with pytest.raises(pl.InputError, match="Call this outside it"), torch.autocast("cpu"):
        pl.compare(model, tokens)


def test_stock_and_unusual_modules_are_told_their_own_way_out(torch, modules):
    x, locked = torch.randn(2, 5, 4), torch.nn.Linear(4, 4)
    locked.lock, mask = threading.Lock(), torch.nn.Transformer.generate_square_subsequent_mask(5)
    for model, options, message in [
        (modules.encoder(), {}, r"dropout.* in the module layers.0.*Call eval\(\)"),
        (modules.encoder().eval(), {"mask": mask}, "Say so yourself with is_causal="),
        (torch.nn.LazyLinear(3), {}, "no values yet"),
        (locked, {}, "deepcopy fails on it.*_thread.lock"),
        (modules.Around(lambda layer, x: x + layer.weight.data.sum()), {}, r"Write .detach\(\) in place of .data"),
    ]:
        with pytest.raises(pl.InputError, match=message):
            pl.compare(model, x, **options)


@pytest.mark.filterwarnings("ignore:.*Disabling autocast")
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_autocast_for_another_device_does_not_pass_for_fp32(torch, modules, device):
    with pytest.raises(pl.InputError, match="autocast region is for another device"):
        pl.compare(modules.in_autocast(device), torch.randn(4, 4), regimes="as_written")


def test_a_backward_that_export_drops_is_noticed(torch, modules):
    model = modules.Around(lambda layer, x: modules.StraightThrough.apply(layer(x)))
    with pytest.raises(pl.InputError, match=r"not give PyTorch's own gradients.*the gradient of 'first\."):
        pl.gradient_underflow(lambda model, x: model(x).sum(), model, torch.randn(4, 4))
    with pytest.warns(UserWarning, match="export drops StraightThroughBackward"):
        pl.from_torch(model.requires_grad_(False), torch.randn(4, 4))
    assert not any(parameter.requires_grad for parameter in model.parameters())
