"""A module's verdict is held against the module itself, as PyTorch really runs it."""

import copy

import jax
import pytest

import precision_lab as pl
from tests.functions import distance, judged, line_of

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("quick_compilation")]


def error_of(found, expected):
    return distance(found.detach().float(), expected.detach())


@pytest.fixture
def late(torch):
    return torch.randn(8, 4), 3000 + torch.arange(8)


def test_a_buffer_that_the_cast_rounds_is_the_cause_and_the_fix_keeps_it(torch, modules, late):
    model, (x, positions) = modules.Waves(), late
    real = error_of(copy.deepcopy(model).bfloat16()(x.bfloat16(), positions), model(*late))
    table = pl.audit(model, *late, regime="bf16_fused", logits=False)
    assert table.attrs["worst_error"] < 0.01 and table.attrs["real_error"] == pytest.approx(real, rel=1e-5)
    assert (table.attrs["verdict"], table.attrs["first_line"]) == ("broken", line_of(modules.Waves, "angles ="))
    assert "the buffer rates" in table.findings[1]

    with pytest.warns(UserWarning, match="needs no rule, but it has to be run with pl.apply_to_torch"):
        fix = pl.find_policy(model, *late, base="bf16_fused", logits=False)
    fixed = error_of(pl.apply_to_torch(model, fix, *late)(*late), model(*late))
    row = pl.compare(model, *late, regimes=fix, logits=False).iloc[1]
    assert (row.verdict, row.real_error) == ("safe", pytest.approx(fixed, rel=1e-5))


def test_a_product_that_autocast_narrows_is_the_cause(torch, modules, late):
    model = torch.nn.ModuleDict({"waves": modules.Waves()})

    def call(model, *inputs):
        return model["waves"](*inputs)

    with torch.autocast("cpu", torch.bfloat16):
        real = call(model, *late)
    found = judged(call, model, *late, regime="bf16_amp")
    assert found["real_error"] == pytest.approx(error_of(real, call(model, *late)), rel=1e-5)
    place = [found[key] for key in ("verdict", "first_scope", "first_op", "first_line")]
    assert place == ["broken", "waves", "dot_general", line_of(modules.Waves, "angles =")]


def test_a_fix_passes_its_witness_where_the_prediction_needs_none(torch, modules):
    model, x = modules.Ramp(), torch.randn(900, 4)
    found = judged(model, x, regime="bf16_fused")
    assert (found["verdict"], found["first_line"]) == ("broken", line_of(modules.Ramp, "arange"))
    fix = pl.find_policy(model, x, base="bf16_fused", logits=False)
    assert error_of(pl.apply_to_torch(model, fix, x)(x), model(x)) < 0.01


def test_a_module_that_raises_once_it_is_cast_gets_no_pass(torch):
    def masked(layer, x):
        return layer(x).masked_fill(torch.eye(4, dtype=torch.bool), -1e9).softmax(-1)

    found = judged(masked, torch.nn.Linear(4, 4), torch.randn(4, 4), regime="fp16_fused")
    assert found["verdict"] == "unverified" and "could not be run after .to(torch.float16)" in found["reason"]


def test_a_buffer_that_was_cast_before_the_call_is_doubted(torch, modules, late):
    x, positions = late
    found = judged(modules.Waves().bfloat16(), x.bfloat16(), positions, regime="as_written")
    assert found["verdict"] == "unverified" and "A table was rounded to bfloat16" in found["reason"]


def test_a_region_without_gradients_keeps_its_scopes_and_lines(torch, modules, late):
    @torch.no_grad()
    def call(model, *inputs):
        with torch.autocast("cpu", enabled=False):
            return model[0](*inputs)

    table = pl.explain(call, torch.nn.ModuleList([modules.Waves()]), *late, regime="bf16_fused")
    assert set(table.scope) == {"0", "0.layer"} and line_of(modules.Waves, "angles =") in set(table.line)


def test_a_kernel_that_the_cpu_lacks_hides_nothing(torch, modules):
    def pooled(model, x):
        return torch.nn.functional.avg_pool3d(model(x)[None, None], 1)

    assert pl.compare(pooled, modules.Ramp(), torch.randn(900, 4), regimes="bf16_fused").verdict[1] == "broken"


@pytest.mark.parametrize("regime", ["bf16_fused", "bf16_amp", "fp16_amp"])
def test_a_stock_lstm_keeps_a_real_verdict(torch, regime):
    row = pl.compare(torch.nn.LSTM(4, 4), torch.randn(3, 2, 4), regimes=regime, kl_budget=0.02).iloc[1]
    assert row.verdict == "safe" and row.real_error > 0


def test_the_function_of_a_module_follows_the_dtype_of_its_arguments(torch, modules, late):
    fn, params = pl.from_torch(modules.Waves(), *late)
    gradient = jax.grad(lambda *args: fn(*args).astype("float32").sum())
    row = pl.compare(gradient, params, *(x.numpy() for x in late), regimes="bf16_fused", logits=False).iloc[1]
    assert row.worst_error < 0.03 and row.verdict == "broken"


def test_a_class_that_is_named_as_a_norm_widens_no_product(torch, modules):
    table = pl.explain(modules.ProjectionNorm(), torch.randn(4, 4), regime="fp16")
    assert table.format[table.op == "dot_general"].tolist() == ["fp16"]


@pytest.mark.long
def test_the_padding_of_a_real_encoder_decides_nothing(torch):
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(["Tea.", "The kettle had boiled twice before anyone came down to the kitchen."], padding=True)
    batch = {key: torch.tensor(values) for key, values in batch.items()}
    row = pl.compare(model, regimes="int8", logits=False, **batch).iloc[1]

    fn, params = pl.from_torch(model, **batch)
    arrays, real = {key: x.numpy() for key, x in batch.items()}, batch["attention_mask"].numpy() == 1
    exact, quantised = (pl.jit(pl.autocast(fn, regime))(params, **arrays) for regime in ("fp32", "int8"))
    by_hand = distance(quantised["last_hidden_state"][real], exact["last_hidden_state"][real])
    assert row.worst_error == pytest.approx(by_hand, rel=0.1)
    assert distance(quantised["last_hidden_state"], exact["last_hidden_state"]) > 1.2 * by_hand
