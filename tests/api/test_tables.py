"""The API's tables say what they show, trip gates, and are stored as runs."""

import pickle
import re

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import precision_lab as pl

pytestmark = pytest.mark.usefixtures("quick_compilation")

LOUD = jnp.array([1.0, 300.0])


def rms_norm(x):
    with pl.scope("<square>"):
        square = x * x
    return x / jnp.sqrt(jnp.mean(square))


def test_compare_gives_a_verdict_and_the_budget_decides():
    table = pl.compare(rms_norm, LOUD, logits=False)
    assert dict(zip(table.regime, table.verdict, strict=True)) == {"fp32": "safe", "bf16": "safe", "fp16": "broken"}
    assert table.findings[1] == "fp16 is broken. The relative error is 1, over the budget of 0.01."
    error = table.worst_error[1]
    assert pl.compare(rms_norm, LOUD, logits=False, kl_budget=error / 2).verdict[1] == "degraded"
    assert pl.compare(rms_norm, LOUD, logits=False, kl_budget=1.5, fail_on="degraded").verdict[2] == "tight"


def test_no_regime_is_blamed_for_a_nan_that_fp32_has_too():
    with pytest.warns(UserWarning, match="NaN in FP32 too"):
        assert pl.compare(jnp.log, -LOUD, regimes="bf16").verdict.tolist() == ["broken", "unverified"]


@pytest.mark.parametrize("study", [pl.compare, pl.audit])
def test_a_gate_raises_with_the_findings(study):
    with pytest.raises(pl.GateTripped, match="fp16 is broken"):
        study(rms_norm, LOUD, logits=False, fail_on="broken")
    study(rms_norm, LOUD / 300, logits=False, fail_on="degraded")
    with pytest.raises(pl.InputError, match="Did you mean 'broken'"):
        study(rms_norm, LOUD, fail_on="borken")


def test_a_sound_regime_does_not_hide_a_broken_one_of_its_name():
    with pytest.raises(pl.GateTripped, match="custom is broken"):
        pl.compare(rms_norm, LOUD, regimes=[{"base": "fp16"}, {"base": "bf16"}], logits=False, fail_on="broken")


def test_what_is_unverified_trips_every_gate_but_broken():
    def solve(x):
        return jnp.linalg.cholesky(jnp.diag(x))

    with pytest.warns(UserWarning, match="cholesky"):
        assert pl.compare(solve, LOUD, regimes="bf16", logits=False, fail_on="broken").verdict[1] == "unverified"
        with pytest.raises(pl.GateTripped, match="bf16 is unverified"):
            pl.compare(solve, LOUD, regimes="bf16", logits=False, fail_on="degraded")


def test_the_calls_that_findings_give_lead_to_a_fix():
    names = {"pl": pl, "model": rms_norm, "inputs": [LOUD]}
    audited = eval(pl.compare(rms_norm, LOUD).findings[-1].split("\n    ")[1], names)
    assert "mul in <square>, which reaches 90,000" in audited.findings[1]
    exec("\n".join(audited.findings[-1].split("\n    ")[1:]), names)
    np.testing.assert_allclose(names["fixed"](LOUD), rms_norm(LOUD), rtol=2e-3)


def test_the_next_call_judges_as_this_one_did():
    table = pl.compare(rms_norm, LOUD, regimes="bf16", logits=False, kl_budget=1e-6)
    audited = eval(table.findings[-1].split("\n    ")[1], {"pl": pl, "model": rms_norm, "inputs": [LOUD]})
    assert audited.findings[0] == table.findings[0] and "kl_budget=1e-06, logits=False)" in audited.findings[-1]


def test_a_notebook_shows_the_verdict_first_and_a_slice_shows_none():
    table = pl.audit(rms_norm, LOUD, logits=False)
    page = table._repr_html_()
    assert page.index("fp16 is broken") < page.index("<table") and "<square>" not in page
    assert repr(table).startswith("fp16 is broken")
    assert type(table[:1]) is pd.DataFrame
    assert pickle.loads(pickle.dumps(table)).findings == table.findings


def loss(w, x):
    return 1e-4 * (1e-4 * (x * w)).sum()


def tracked():
    optimizer, gradients = pl.track_underflow(loss_scales=[1, 256]), {"w": jnp.array([1e-8, 1.0]), "b": LOUD}
    return pl.underflow_table(optimizer.update(gradients, optimizer.init(gradients))[1])


@pytest.mark.parametrize(
    ("make", "stored_as", "words"),
    [
        (lambda: pl.compare(rms_norm, LOUD), "summary", "fp16 is broken"),
        (lambda: pl.audit(rms_norm, LOUD), "operations", "fp16 is broken"),
        (lambda: pl.explain(lambda x: x + 1e-8, LOUD, regime="fp16"), "summary", "1e-08 becomes 0"),
        (lambda: pl.gradient_underflow(loss, LOUD, LOUD, regimes="fp16", table="scopes"), "scopes", "loss scale"),
        (tracked, "summary", "sends to zero 25% of the nonzero gradients, most of them in w"),
    ],
)
@pytest.mark.heavy
def test_each_table_is_stored_as_a_run_with_a_report(make, stored_as, words, tmp_path):
    table = make()
    saved = table.save(tmp_path)
    (run,) = pl.load_results(tmp_path)
    pd.testing.assert_frame_equal(run.table(stored_as), pd.DataFrame(table), check_dtype=False)
    assert run == saved and run.findings == table.findings
    page = (run.path / "report.html").read_text("utf-8")
    assert words in re.sub("<[^>]*>", "", page) and "could not be" not in page


def test_printing_shows_the_figures_that_answer():
    assert re.search(r"<square> +mul +fp16 +90,000 +0.728 +zeroes", str(pl.audit(rms_norm, LOUD, logits=False)))
    assert re.search(r"relative error +0 +\S+ +1\n", str(pl.compare(rms_norm, LOUD, logits=False)))
    assert re.search(r"fp16 +1 +False +25% +0% +0%\n +2\^8 +False +0% +25% +25%", str(tracked()))
    fix = pl.get_regime({"base": "fp16", "name": "fix", "rules": [{"scope": "$", "format": "fp32"}]})
    assert re.fullmatch("fix: fp32 parameters, fp16 compute.*; operations in no scope → fp32", str(fix))


def test_the_tracker_names_a_better_loss_scale_only_if_there_is_one():
    optimizer, gradients = pl.track_underflow(), [jnp.array([1e-8, 1.0]), jnp.ones(2)]
    lost, better, _ = pl.underflow_table(optimizer.update(gradients, optimizer.init(gradients))[1]).findings
    assert lost.endswith("in scope 0.") and better == "Of the loss scales counted, 2^8 loses least: 0%."
    assert "loses least" not in str(tracked())  # 2^8 saves one gradient and overflows another


def test_an_audit_names_the_epsilon_behind_a_nan():
    cause = pl.audit(lambda x: x / jnp.sqrt(x * x + 1e-12), jnp.arange(2.0), logits=False).findings[1]
    assert cause.startswith("First at fault is add") and "the constant 1e-12 becomes 0." in cause


@pytest.mark.torch
def test_a_handwritten_norm_that_half_turns_to_nan_is_named_and_is_not_safe():
    import torch

    class Norm(torch.nn.Module):
        def forward(self, x):
            return x / ((x * x).mean() - x.mean() ** 2).sqrt()

    module, x = torch.nn.Sequential(Norm()), torch.tensor([100.0, 500.0])
    verdict, cause, _ = pl.audit(module, x, logits=False).findings
    assert verdict.startswith("fp16 is broken") and "mul in scope 0, which reaches 250,000" in cause
    assert pl.compare(module, x, regimes="fp16", logits=False).verdict[1] == "broken"
    assert pl.apply_to_torch(module, "fp16", x)(x).isfinite().all() and module(x.half()).isnan().all()
    assert pl.audit(module.half(), x.half(), regime="as_written", logits=False).attrs["verdict"] == "broken"


def test_diff_sees_a_regression_in_ones_own_model(cli):
    pl.compare(rms_norm, LOUD / 300, logits=False).save("before")
    pl.compare(rms_norm, LOUD, logits=False).save("after")
    status, printed = cli("diff", "before", "after", "fail_on=worse")
    assert status == 1 and "fp16 went from safe to broken." in printed


def test_has_aux_leaves_the_figures_as_they_are():
    def with_extras(w, x):
        return loss(w, x), {"norm": optax.tree.norm(w), "label": "text"}

    plain = pl.gradient_underflow(loss, LOUD, LOUD, regimes="fp16")
    pd.testing.assert_frame_equal(pl.gradient_underflow(with_extras, LOUD, LOUD, regimes="fp16", has_aux=True), plain)
    with pytest.raises(pl.InputError, match="must return a pair"):
        pl.gradient_underflow(loss, LOUD, LOUD, has_aux=True)


def test_regimes_may_stand_between_commas_and_the_next_call_names_a_file(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("base: fp16")
    table = pl.compare(rms_norm, LOUD, regimes=f"bf16, {file}")
    assert table.regime.tolist() == ["fp32", "bf16", "mine"]
    assert table.findings[-1].code == f'pl.audit(model, *inputs, regime="{file}")'
