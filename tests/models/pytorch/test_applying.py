"""A regime on a real PyTorch module."""

import copy
import importlib
import pickle

import pytest

import precision_lab as pl

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("quick_compilation")]


def regime(*rules, base="fp16_fused"):
    return {"name": "fix", "base": base, "rules": list(rules)}


def test_a_fix_runs_in_pytorch_as_predicted(torch, modules):
    model, inputs = modules.neox()
    assert not copy.deepcopy(model).half()(**inputs).logits.isfinite().all()
    fix, measures = regime({"role": "scores", "format": "fp32"}), importlib.import_module("benchmarks.pytorch_models")
    fixed, (before, predicted, real) = measures.kl_of_fix(model, inputs, fix)
    assert not before < 1
    assert predicted / 2 < real < predicted * 2
    assert fixed.gpt_neox.layers[0].mlp.dense_4h_to_h.weight.dtype == torch.float16
    # Other shapes, and code that the example did not reach: a mask and a KV cache.
    prompt, mask = torch.randint(40, (3, 5)), (torch.arange(5) >= torch.tensor([[0], [2], [1]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 3, "pad_token_id": 0}
    assert torch.equal(fixed.generate(prompt, **options), model.generate(prompt, **options))


@pytest.mark.long
@pytest.mark.parametrize("name", ["pythia", "flan-t5"])
def test_the_fix_of_a_real_model_runs_in_pytorch_as_predicted(torch, name):
    measures = importlib.import_module("benchmarks.pytorch_models")
    model, (paragraph, unseen) = measures.LANGUAGE_MODELS[name]()
    fix = pl.find_policy(measures.first_output, model, **paragraph, base="fp16_fused", logits=True)
    _, (before, predicted, real) = measures.kl_of_fix(model, unseen, fix)
    assert not before < 1
    assert predicted / 2 < real < predicted * 2
    # On flan-t5, PyTorch's own KL for the paragraph differs over tenfold between draws, so only a mean can be held.
    predicted, real = measures.kl_by_draw(model, paragraph, fix).mean(axis=1)
    assert predicted / 2 < real < predicted * 2


def test_weights_and_activations_have_the_dtypes_of_the_rules(torch, modules):
    model, tokens, seen = modules.Tagger(gain=1000.0).eval(), torch.randint(12, (3, 5)), {}
    rules = [{"scope": "mlp.up", "format": "bf16"}, {"scope": "mlp", "format": "fp32"}]
    fixed = pickle.loads(pickle.dumps(pl.apply_to_torch(model, regime(*rules), tokens)))
    for path, part in fixed.named_children():
        part.register_forward_hook(lambda part, args, y, path=path: seen.update({path: str(y.dtype)[6:]}))
    logits = fixed(tokens[:2]).logits
    wide = dict.fromkeys(["norm", "mlp", "drop", "statistics"], "float32")
    assert seen == {"embed": "float16", "head": "float16", **wide}
    weights = [fixed.embed.weight, fixed.mlp.up.weight, fixed.mlp.down.weight]
    assert [weight.dtype for weight in weights] == [torch.float16, torch.bfloat16, torch.float32]
    assert fixed.head.weight is fixed.embed.weight
    torch.testing.assert_close(logits, model(tokens[:2]).logits, atol=0.02, rtol=0)
    logits.sum().backward()
    assert all(weight.grad.dtype == weight.dtype and weight.grad.any() for weight in weights)


def test_a_residual_stream_stays_wide_through_writes_in_place_and_the_models_own_casts(torch):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(1, 1)

        def forward(self, x):
            x = x * 1
            x += self.linear(x)
            return x.to(self.linear.weight.dtype)

    model, x = Block(), torch.tensor([[60000.0]])
    model.load_state_dict({"linear.weight": torch.ones(1, 1), "linear.bias": torch.zeros(1)})
    assert pl.apply_to_torch(model, "fp16", x)(x).item() == torch.inf
    assert pl.apply_to_torch(model, regime({"role": "residual", "format": "fp32"}), x)(x).item() == 120000


def test_a_product_with_no_batch_axes_is_a_linear_layer_here_too(torch, modules):
    weight, x = torch.randn(4, 4), torch.randn(2, 3, 4)
    model = modules.Step(lambda x: x @ weight)
    fix = regime({"role": "linear", "format": "bf16"}, base="fp32")
    assert pl.explain(model, x, regime=fix).format.tolist() == ["bf16"]
    assert torch.equal(pl.apply_to_torch(model, fix, x)(x), (x.bfloat16() @ weight.bfloat16()).float())


def test_the_products_of_experts_are_products(torch, tmp_path):
    import transformers

    from benchmarks.tiny_causal_models import write

    model = transformers.AutoModelForCausalLM.from_pretrained(write("mixtral", tmp_path, num_hidden_layers=1))
    inputs = {"input_ids": torch.arange(8)[None], "use_cache": False}
    fixed = pl.apply_to_torch(model, "bf16_amp", **inputs)
    assert fixed.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16
    torch.testing.assert_close(fixed(**inputs).logits, model(**inputs).logits, atol=0.1, rtol=0)


@pytest.mark.parametrize("given", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("base", ["fp16", "bf16"])
@pytest.mark.parametrize("count", [1, 2])
def test_masks_that_fill_a_row_with_their_limit_stay_finite(torch, given, base, count):
    class Masked(torch.nn.Module):
        def forward(self, x, mask):
            return torch.softmax(sum([mask] * count, x * 2), -1)

    dtype = getattr(torch, given)
    x, mask = torch.ones(1, 4), torch.full((1, 4), torch.finfo(dtype).min / count, dtype=dtype)
    assert torch.equal(pl.apply_to_torch(Masked(), base, x, mask)(x, mask).float(), Masked()(x, mask))


def test_a_recurrent_layer_takes_fp32_input(torch):
    model, x = torch.nn.LSTM(4, 4), torch.randn(5, 2, 4)
    expected, _ = copy.deepcopy(model).bfloat16()(x.bfloat16())
    assert torch.equal(pl.apply_to_torch(model, "bf16_fused", x)(x)[0], expected.float())


def test_an_error_leaves_pytorch_as_it_was(torch):
    fixed = pl.apply_to_torch(torch.nn.Sequential(torch.nn.Linear(2, 2)), "bf16", torch.ones(2))
    with pytest.raises(RuntimeError):
        fixed(torch.ones(3))
    assert not torch.overrides.has_torch_function([torch.ones(1)])
    assert fixed(torch.ones(2)).shape == (2,)


def test_what_pytorch_cannot_express_is_said(torch, modules):
    x = torch.ones(1, 1, 3, 4)
    model = modules.after_a_layer(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    with pytest.warns(UserWarning, match="In 1, what fix has in fp16 is part of a call that takes fp32"):
        pl.apply_to_torch(model, regime({"role": "scores", "format": "fp32"}), x)
    for spec, message in [
        ("fp8", "cannot express the recipe fp8"),
        ("tf32", "arithmetic in tf32"),
        ("fp16_pure", "fp16 accumulators"),
        (regime({"scope": "layers.0", "format": "fp32"}), "matches no operation"),
    ]:
        with pytest.raises(pl.InputError, match=message):
            pl.apply_to_torch(model, spec, x)
    with pytest.raises(pl.InputError, match="takes the module itself"):
        pl.apply_to_torch(lambda model, x: model(x), "fp16", model, x)
