"""`find_policy`: the search, on a model with a planted fault and on a real one."""

import html
import shlex

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import precision_lab as pl
from precision_lab.profiling.costs import count_costs
from precision_lab.report.numbers import scientific
from precision_lab.studies.experiments import get_experiment
from precision_lab.studies.inputs import open_inputs
from precision_lab.studies.keys import TextSpec
from precision_lab.subjects.staged import StagedSubject
from tests import real_stacks
from tests.printing import check_printed_form, printed

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.heavy]

SHORT = {"text": "bundled:paragraph", "max_tokens": 48}


@pytest.fixture(scope="module")
def repaired(faulty, tmp_path_factory):
    out = tmp_path_factory.mktemp("two words, and a comma")
    return pl.run("find_policy", model=faulty, **SHORT, kl_budget=1e-3, out=out)


def code_in(finding):
    return finding.code


def test_the_found_policy_is_small_and_comes_first(repaired):
    base, found = repaired.summary.iloc[1], repaired.summary.iloc[2]
    assert np.isnan(base.kl_mean) and found.kl_mean < 1e-3 and found.meets_budget
    assert set(repaired.table("rules").part) == {"layers.1.mlp.up", "activation", "layers.1.mlp.down"}
    assert 0 < found.fp32_flop_share < 0.2
    assert repaired.findings[0].startswith(f"The fix takes fp16 from NaN to KL {scientific(found.kl_mean)}, within")
    assert "layers.1.mlp.up: model.layers.1.mlp.up_proj" in code_in(repaired.findings[0]).splitlines()


def test_the_printed_command_verifies_the_fix(repaired, cli):
    (command,) = (code_in(finding) for finding in repaired.findings if finding.startswith("Next, verify"))
    assert cli(*shlex.split(command.removeprefix("python -m precision_lab")))[0] == 0
    verified = pl.load_results(repaired.path.parent)[-1]
    assert verified.config["text"] == "bundled:passages" and verified.summary.regime[1] == "fp16_fixed"
    assert 0.2 < verified.summary.kl_mean[1] / repaired.summary.kl_mean[2] < 5


def test_each_stack_is_printed_as_it_is_stored(repaired):
    stacks = repaired.table("stacks")
    assert stacks["stack"].tolist() == ["Transformers", "Flax with jmp"] and stacks.meets_budget.all()
    for row in stacks.itertuples():
        (finding,) = (each for each in repaired.findings if each.startswith(f"In {row.stack}"))
        assert code_in(finding) == row.code and f"KL {scientific(row.kl_mean)}, within" in finding
        assert f"<pre>{row.code}</pre>" in html.unescape((repaired.path / "report.html").read_text())


def test_flax_has_the_printed_kl(repaired, faulty):
    row = repaired.table("stacks").set_index("stack").loc["Flax with jmp"]
    windows = open_inputs(str(faulty), TextSpec("bundled:long", max_tokens=48), None).windows
    assert 0.5 < real_stacks.in_flax(row.code, faulty, windows) / row.kl_mean < 2
    assert np.isnan(real_stacks.in_flax(row.code.replace("activation", "nothing"), faulty, windows))


@pytest.fixture(scope="module")
def outliers(copy_checkpoint):
    """Each row of layer 1's down projection has one huge weight, which reads only zeros but sets the row's scale."""
    folder = copy_checkpoint()
    tensors = {name: np.array(x, np.float32) for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][0] = 0
    tensors["model.layers.1.mlp.down_proj.weight"][:, 0] = 1000
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_the_layer_that_quantising_spoils_is_left_wide(outliers, tmp_path):
    by_row = {"format": "int8", "block": "row"}
    cache = {"role": "kv_cache", "recipe": {"activations": by_row}}
    base = pl.get_regime({"base": "fp32", "recipe": {"weights": by_row}, "rules": [cache]})
    run = pl.run("find_policy", model=outliers, **SHORT, base=base, kl_budget=0.1, out=tmp_path)
    assert run.table("rules").modules.tolist() == ["model.layers.1.mlp.down_proj"]
    assert run.summary.meets_budget.tolist() == [True, False, True]
    in_blocks = 3 * 24 * (2 * 64 + 2 * 32 + 3 * 40)
    shares = np.array([0, in_blocks, in_blocks - 24 * 40]) / (in_blocks + 24 * 260)
    assert run.summary.quantized_weight_share.tolist() == pytest.approx(shares)
    assert run.summary.bits_per_weight.tolist() == pytest.approx(32 - (32 - 8) * shares)
    stored = pl.get_regime(run.path / "regime.yaml")
    assert (stored.recipe, stored.rules[1:]) == (base.recipe, base.rules)
    assert get_experiment(str(run.path / "config.yaml")).jobs({})[0].config.base == base
    compressor, llama_cpp = run.table("stacks").itertuples()
    assert r"re:model\.layers\.1\.mlp\.down_proj$" in compressor.code and compressor.meets_budget
    assert compressor.remarks.endswith("the KV cache unquantised.")
    assert f"llama.cpp cannot take this fix. {llama_cpp.remarks}" in run.findings


def test_tensors_are_chosen_one_by_one_and_the_stored_fix_has_the_measured_kl(tiny, tmp_path):
    base = pl.get_regime({"base": "fp32", "recipe": {"weights": {"format": "int6", "block": "row"}}})
    budget = pl.run("kl_vs_fp32", model=tiny, **SHORT, regimes=[base], out=tmp_path).summary.kl_mean[1] / 2
    run = pl.run("find_policy", model=tiny, **SHORT, base=base, kl_budget=budget, out=tmp_path)
    assert 0.5 * budget < run.summary.kl_mean_search[2] <= 0.8 * budget
    tensors = run.table("tensors")
    by_kind = tensors.groupby(tensors.scope.str.split(".", n=2).str[2]).is_promoted
    assert len(tensors) == 21 and (by_kind.nunique() == 2).any()
    added = run.summary.weight_bytes[2] - run.summary.weight_bytes[1]
    assert added == pytest.approx(tensors.elements[tensors.is_promoted].sum() * (32 - 6) / 8, abs=1)
    assert run.table("ranking").is_estimate.all()
    check_printed_form(run)
    widened, text = by_kind.sum(), printed(run)
    assert all(f"{kind} ({count} layer" in text for kind, count in widened[widened > 0].items()) and "adds" in text
    again = pl.run("kl_vs_fp32", model=tiny, **SHORT, regimes=[run.path / "regime.yaml"], out=tmp_path)
    assert again.summary.kl_mean[1] == pytest.approx(run.summary.kl_mean_search[2])


@pytest.mark.parametrize(("base", "wide"), [("int4", "bf16"), ("nf4", "bf16"), ("mxfp4", "fp32"), ("own.yaml", "bf16")])
def test_each_recipe_is_a_base(base, wide, tmp_path, monkeypatch):
    def model(weights, x):
        return pl.scope("outliers")(jnp.dot)(pl.scope("plain")(jnp.dot)(x, weights[0]), weights[1])

    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.yaml").write_text("base: bf16\nrecipe: {weights: {format: int5, block: 32, scale: fp16}}")
    plain, outliers, x = np.random.default_rng(0).standard_normal((3, 32, 32), np.float32)
    plain[:, 0], outliers[0] = 0, 1000  # which nothing reads, but which sets each block's scale
    fix = pl.find_policy(model, (plain / 6, outliers / 6), x, base=base, kl_budget=0.1, logits=True)
    assert list(map(str, fix.rules)) == [f"outliers → {wide}"] and fix.recipe == pl.get_regime(base).recipe


@pytest.mark.slow
def test_a_budget_that_cannot_be_met_is_said_to_be_so(tiny, tmp_path):
    keys = {"base": "fp8", "promote_to": "bf16", "kl_budget": 1e-9, "verify_text": "bundled:long"}
    run = pl.run("find_policy", model=tiny, **SHORT, **keys, out=tmp_path)
    assert run.findings[0].startswith("No promotion meets the budget")
    assert not run.summary.meets_budget[2]


def test_a_mapping_with_a_narrow_cache_is_a_base(tiny, tmp_path):
    base = {"base": "fp32", "rules": [{"role": "kv_cache", "recipe": "mxfp4"}]}
    run = pl.run("find_policy", model=tiny, **SHORT, verify_text="bundled:prompts", base=base, out=tmp_path)
    assert run.summary.meets_budget.tolist() == [True, False, True]
    assert run.table("rules").part.str.contains("kv").all()


def test_a_tf32_weight_takes_four_bytes(tiny):
    inputs = open_inputs(str(tiny), TextSpec("bundled:paragraph", max_tokens=8), None)
    costs, tf32 = count_costs(inputs.pretrained, inputs.windows[0]), pl.get_regime("tf32")
    assert costs.bits_per_multiplied_weight(tf32) == 32 and costs.bits_per_value(tf32) == 19


def test_a_cast_with_no_scale_has_the_ceiling_of_its_own_format():
    def model(w, x):
        return pl.scope("loud")(jnp.matmul)(x, w)

    w, x = np.eye(2, dtype=np.float32), np.float32([[448, 1]])
    with pytest.warns(UserWarning, match="could still overflow dot_general in loud, whose headroom is 1"):
        assert not pl.find_policy(model, w, x, base="fp8_unscaled", logits=False).rules
    assert str(*pl.find_policy(model, w, 2 * x, base="fp8_unscaled", logits=False).rules) == "loud → fp32"


def test_scores_that_measurement_belies_are_withdrawn(tmp_path, monkeypatch, outliers):
    """The one layer that matters is scored as harmless, as a saturated softmax makes its queries seem."""

    def blind(subject, regime):
        return seeing(subject, regime) | {"layers.1.mlp.down": 1e-9}

    seeing = StagedSubject.tensor_errors
    monkeypatch.setattr(StagedSubject, "tensor_errors", blind)
    base = {"base": "fp32", "recipe": {"weights": {"format": "int8", "block": "row"}}}
    run = pl.run("find_policy", model=outliers, **SHORT, base=base, kl_budget=0.1, out=tmp_path)
    assert run.table("rules").part.tolist() == ["layers.1.mlp.down"] and "tensors" not in run.tables
    ranking = run.table("ranking")
    assert ranking.part[0] == "layers.*.mlp.down" and not ranking.is_estimate.any()
