import json
import shlex

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import precision_lab as pl
from precision_lab.data.rollouts import Rollout
from precision_lab.devices.compiler import get_backend
from precision_lab.models.loader import open_checkpoint
from precision_lab.models.staged import read_weights
from precision_lab.streaming.programs import Programs
from precision_lab.studies.engine_mismatch.judging import Expectation, judge
from precision_lab.studies.engine_mismatch.misreadings import check_reading
from precision_lab.studies.engine_mismatch.scoring import score
from tests.data.conversations import save_tokenizer
from tests.servers import scripted

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.heavy]

FP32, BF16, BOS = pl.get_regime("fp32"), pl.get_regime("bf16"), 257
ROWS, PROMPT, WIDTH = 4, 6, 30
PROMPTS = np.random.default_rng(0).integers(256, size=(ROWS, PROMPT))


@pytest.fixture(scope="module")
def forward(tiny):
    """Log-probabilities from the whole model at once, which shares no batching or reduction with the study."""
    pretrained = open_checkpoint(str(tiny))
    run, weights = pl.jit(pl.autocast(pretrained.model, FP32)), read_weights(pretrained)
    return lambda tokens: log_softmax(np.array(run(weights, np.int32(tokens)), float), -1)


@pytest.fixture(scope="module")
def engine(forward):
    """Samples from the log-probabilities as `shape` leaves them, and reports those."""

    def sample(shape=lambda logprobs: logprobs, prompts=PROMPTS):
        rng, tokens, reported = np.random.default_rng(1), np.zeros((ROWS, WIDTH), int), []
        tokens[:, :PROMPT] = prompts
        for place in range(PROMPT, WIDTH):
            shaped = log_softmax(shape(forward(tokens)[:, place - 1]), -1)
            tokens[:, place] = (shaped + rng.gumbel(size=shaped.shape)).argmax(1)
            reported.append(shaped[range(ROWS), tokens[:, place]])
        return [Rollout(*own) for own in zip(prompts, tokens[:, PROMPT:], np.transpose(reported), strict=True)]

    return sample


def noisy(size, seed=2):
    rng = np.random.default_rng(seed)
    return lambda logprobs: logprobs + size * rng.normal(size=logprobs.shape)


def shaping(temperature=1, top_k=None, top_p=1):
    def shape(logprobs):
        scaled = noisy(0.01)(logprobs) / temperature
        for row in scaled:
            order = np.argsort(-row)[:top_k]
            p = np.exp(log_softmax(row[order]))
            row[np.setdiff1d(range(len(row)), order[p.cumsum() - p < top_p])] = -np.inf
        return scaled

    return shape


def altered(rollouts, change):
    return [Rollout(each.prompt, each.tokens, change(each.logprobs)) for each in rollouts]


def saved(path, rollouts):
    path.write_text("".join(each.to_json() + "\n" for each in rollouts))
    return path


def expected_of(forward, rollouts, temperature=1):
    tokens = np.array([[*each.prompt, *each.tokens] for each in rollouts])
    logprobs = log_softmax(forward(tokens) / temperature, -1)
    return np.take_along_axis(logprobs[:, PROMPT - 1 : -1], tokens[:, PROMPT:, None], 2)[..., 0]


@pytest.fixture(scope="module")
def drifting(tiny, engine, tmp_path_factory):
    folder, rollouts = tmp_path_factory.mktemp("drifting"), engine(noisy(0.3))
    rollouts[1].logprobs[3] = -9999
    keys = {"rollouts": saved(folder / "r.jsonl", rollouts), "regimes": "bf16", "fail_on": "unexplained"}
    return pl.run("engine_mismatch", model=tiny, out=folder, quote=True, **keys), rollouts


def test_the_metrics_are_those_of_float64_by_hand(drifting, forward):
    run, rollouts = drifting
    reported, expected = np.array([each.logprobs for each in rollouts]), expected_of(forward, rollouts)
    is_given = reported != -9999
    gaps = np.where(is_given, expected - reported, 0)
    ratios, products = np.exp(gaps[is_given]), np.exp(gaps.sum(1))
    by_hand = {
        "tokens": ROWS * (WIDTH - PROMPT) - 1,
        "logprob_rmse": np.sqrt(np.mean(np.log(ratios) ** 2)),
        "k3": np.mean(ratios - 1 - np.log(ratios)),
        "ratio_p99": np.percentile(ratios, 99),
        "ratio_max": max(ratios),
    }
    summary = pd.read_csv(run.path / "summary.csv", index_col="regime")
    assert list(summary.index) == ["engine", "fp32", "bf16"]
    assert dict(summary.loc["engine", list(by_hand)]) == pytest.approx(by_hand, rel=1e-4)
    by_hand |= {
        "tokens_clipped": np.mean((ratios < 0.8) | (ratios > 1.2)),
        "sequences_clipped": np.mean((products < 0.8) | (products > 1.2)),
        "sequence_ratio_max": max(products),
        "effective_share": sum(products) ** 2 / sum(products**2) / ROWS,
    }
    assert dict(run.table("trainers").set_index("regime").loc["fp32", list(by_hand)]) == pytest.approx(by_hand, 1e-4)

    last_span, rarest = run.table("by_position").iloc[7], run.table("by_probability").query("probability == 0.001")
    assert (last_span.step, last_span.logprob_bias) == (21, pytest.approx(-gaps[:, 21:].mean(), abs=1e-5))
    is_rare = is_given & (np.exp(expected) >= 0.001) & (np.exp(expected) < 0.01)
    assert rarest.logprob_rmse.iloc[0] == pytest.approx(np.sqrt(np.mean(gaps[is_rare] ** 2)), rel=1e-4)
    rollout, step = np.unravel_index(abs(gaps).argmax(), gaps.shape)
    first = run.table("worst_tokens").iloc[0]
    assert (first.rollout, first.step, first.token_id) == (rollout, step, rollouts[rollout].tokens[step])


def test_the_findings_open_with_the_verdict_the_cause_and_a_command(drifting):
    run, _ = drifting
    verdict, cause, *cautions, command = run.answer
    assert verdict.startswith("The engine is unexplained") and "likely cause" in cause
    assert command.endswith("config.yaml") and "candidates=FILE" in command and "Left out: 1 token" in cautions[0]
    assert run.summary.verdict[0] == "unexplained" and run.manifest["gate_tripped"]
    page = (run.path / "report.html").read_text()
    assert page.count("<svg") >= 3 and "The worst tokens" in page and "could not be" not in page


@pytest.fixture(scope="module")
def check(tiny):
    model = open_checkpoint(str(tiny))
    programs = Programs(model, get_backend())

    def rescore(rollouts, temperature):
        return score(model, programs, rollouts, [FP32], temperature=temperature).logprobs.fp32

    def check(rollouts, temperature=1.0):
        scores = score(model, programs, rollouts, [FP32, BF16], temperature=temperature)
        judgement = judge(scores.logprobs, [Expectation("bf16", "fp32", "bf16")], 0, is_named=True)
        check_reading(scores, judgement, rollouts, rescore, BOS)
        return judgement.verdict

    return check


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.7}, {"temperature": 1.05}, {"top_p": 0.9}, {"top_k": 50}, {"temperature": 0.6, "top_k": 20}],
    ids=str,
)
def test_sampling_settings_are_found_out(check, engine, settings):
    named = ", ".join(f"{key}={value}" for key, value in settings.items())
    with pytest.raises(pl.InputError, match=f"after sampling settings, about {named}:"):
        check(engine(shaping(**settings)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda logprobs: logprobs / np.log(10), "if logarithms to base 10:"),
        (lambda logprobs: logprobs / 0.6, "1.67, as they are if divided by a temperature of 0.6 after the softmax:"),
        (lambda logprobs: logprobs / 0.7, "1.43, as they are if divided by a temperature of 0.7 after the softmax:"),
        (lambda logprobs: logprobs * 1.38, "by a factor of 1.38:"),
        (lambda logprobs: logprobs / np.log(2), "if logarithms to base 2:"),
        (lambda logprobs: np.roll(logprobs, 1), "the previous token's"),
        (lambda logprobs: np.roll(logprobs, -1), "the next token's"),
        (lambda logprobs: np.where(np.arange(len(logprobs)) == 5, 0, logprobs), "exactly 0 for 4 tokens"),
    ],
)
def test_misread_numbers_are_found_out(check, engine, change, message):
    with pytest.raises(pl.InputError, match=message):
        check(altered(engine(noisy(0.01)), change))


@pytest.mark.parametrize(
    ("settings", "factor", "message"),
    [
        ({}, 1, "taken before temperature.*Give temperature=1"),
        ({}, 1 / 0.6, "divided by a temperature of 0.6 after the softmax.*and temperature=1"),
        ({"temperature": 0.8}, 1, "give temperature=0.8. If it sampled at 0.6"),
        ({"temperature": 0.6, "top_p": 0.8}, 1, "about temperature=0.6, top_p=0.8:.*Sample with no top-p"),
    ],
)
def test_a_temperature_that_is_not_the_engines_is_found_out(check, engine, settings, factor, message):
    with pytest.raises(pl.InputError, match=message):
        check(altered(engine(shaping(**settings)), lambda logprobs: logprobs * factor), temperature=0.6)


def test_a_server_is_asked_and_every_row_is_scored_at_the_temperature(tiny, engine, forward, tmp_path):
    rollouts = engine(lambda logprobs: logprobs / 0.6)
    (text := tmp_path / "prompts.jsonl").write_text('{"text": "Hello,"}\n{"text": "Secret"}')
    keys = {"model": tiny, "text": text, "regimes": "bf16", "candidates": tiny, "temperature": 0.6, "out": tmp_path}
    with scripted(*map(answer, rollouts)) as (url, requests):
        run = pl.run("engine_mismatch", endpoint=url, **keys)
    assert {request["temperature"] for request in requests} == {0.6} and run.summary.verdict[0] == "explained"
    found, expected = run.table("tokens").set_index("regime").logprob, expected_of(forward, rollouts, 0.6).ravel()
    for row, tolerance in {"fp32": 3e-5, tiny.name: 3e-5, "bf16": 0.3}.items():
        assert_allclose(found[row], expected, atol=tolerance)


def test_the_sampler_draws_at_the_temperature(tiny, forward, tmp_path):
    """At a low one, it seldom takes any but the likeliest token."""
    (text := tmp_path / "prompts.jsonl").write_text('{"text": "Hello,"}\n{"text": "Secret"}')
    keys = {"model": tiny, "text": text, "sampler": "fp32", "new_tokens": WIDTH - PROMPT, "out": tmp_path}
    run = pl.run("engine_mismatch", temperature=0.1, **keys)
    rows = map(json.loads, (run.path / "rollouts.jsonl").read_text().splitlines())
    rollouts = [Rollout(row["prompt_token_ids"], row["token_ids"], row["logprobs"]) for row in rows]
    expected = expected_of(forward, rollouts, 0.1)
    assert_allclose([each.logprobs for each in rollouts], expected, atol=2e-4)
    assert np.median(expected) > np.log(0.5) and run.summary.verdict[0] == "explained"


@pytest.mark.parametrize("temperature", [1, 0.6])
def test_a_bos_that_the_engine_added_is_found_out(check, engine, temperature):
    rollouts = engine(lambda logprobs: logprobs / temperature, np.insert(PROMPTS[:, 1:], 0, BOS, axis=1))
    with pytest.raises(pl.InputError, match="read a BOS in front"):
        check([Rollout(each.prompt[1:], each.tokens, each.logprobs) for each in rollouts], temperature)


def test_another_tokenizer_is_found_out(check, engine):
    ids = np.random.default_rng(3).permutation(260)
    rollouts = [Rollout(ids[each.prompt], ids[each.tokens], each.logprobs) for each in engine()]
    with pytest.raises(pl.InputError, match="another tokenizer"):
        check(rollouts)


@pytest.mark.parametrize(("size", "verdict"), [(0, "explained"), (0.2, "unexplained"), (1, "unexplained")])
def test_real_error_is_taken_for_no_misreading(check, engine, size, verdict):
    assert check(engine(noisy(size))) == verdict


def test_a_cause_that_fits_only_in_part_is_not_named(check, engine):
    assert check(altered(engine(noisy(0.5)), lambda logprobs: logprobs * 1.4)) == "unexplained"


def test_no_precision_is_assumed_and_no_token_is_quoted(tiny, engine, tmp_path):
    file = saved(tmp_path / "r.jsonl", engine(noisy(0.003)))
    run = pl.run("engine_mismatch", model=tiny, rollouts=file, fail_on="unexplained", out=tmp_path)
    assert list(run.summary.regime) == ["engine", "fp32"] and run.summary.verdict[0] == "unverified"
    assert run.manifest["gate_tripped"] and "add regimes=NAME" in run.answer[-1]
    assert "The worst token is at step" in "".join(run.notes)
    named = pl.run(run.path / "config.yaml", regimes="bf16")
    assert named.summary.verdict[0] == "explained" and not named.manifest["gate_tripped"]


def test_a_coarse_file_explains_an_engine_that_runs_it_and_no_other(tiny, engine, forward, copy_checkpoint, tmp_path):
    """`tiny` is the file that is served. The original lies far from it, and from every one of these engines."""
    original = copy_checkpoint(rms_norm_eps=1.0)
    keys = {"model": original, "candidates": tiny, "regimes": "bf16", "out": tmp_path}
    rollouts = engine(noisy(0.2))
    run = pl.run("engine_mismatch", rollouts=saved(tmp_path / "r.jsonl", rollouts), **keys)
    found, file = run.summary.iloc[0], run.summary.iloc[-1]
    assert found.verdict == "unexplained" and found.logprob_rmse < 2 * file.logprob_rmse
    gaps = np.array([each.logprobs for each in rollouts]) - expected_of(forward, rollouts)
    assert (found.judged_by, found.distance) == (tiny.name, pytest.approx(np.sqrt(np.mean(gaps**2)), rel=1e-4))
    assert list(run.summary.regime) == ["engine", "fp32", "bf16", tiny.name]

    run = pl.run("engine_mismatch", rollouts=saved(tmp_path / "r.jsonl", engine(noisy(0.003))), **keys)
    verdict, cause, *_, remark, _ = run.answer
    assert "is explained" in verdict and "may not be rounding" in cause and "epsilon is" in remark


def test_a_regime_explains_its_own_sampler_and_store_tokens_is_honoured(tiny, tmp_path):
    (text := tmp_path / "prompts.jsonl").write_text('{"text": "Hello,"}\n{"text": "Secret"}')
    keys = {"model": tiny, "text": text, "sampler": "bf16", "new_tokens": WIDTH - PROMPT, "out": tmp_path}
    run = pl.run("engine_mismatch", **keys, store_tokens=False)
    assert run.summary.verdict[0] == "explained" and run.summary.logprob_rmse[0] > 1e-3
    assert run.summary.tokens[0] == ROWS * (WIDTH - PROMPT)
    assert not (run.path / "rollouts.jsonl").exists()
    assert not {"token", "token_id", "context"} & {column for name in run.tables for column in run.table(name)}


def answer(rollout):
    logprobs = {"tokens": [f"token_id:{token}" for token in rollout.tokens], "token_logprobs": list(rollout.logprobs)}
    return {"choices": [{"logprobs": logprobs, "prompt_token_ids": rollout.prompt.tolist()}]}


@pytest.mark.parametrize("fault", ["die", (429, {}, {})], ids=["die", "429"])
def test_rollouts_survive_a_server_that_fails_midway(cli, tiny, engine, forward, tmp_path, monkeypatch, fault):
    monkeypatch.setenv("PRECISION_LAB_API_KEY", "sk-secret")
    with scripted(*map(answer, rollouts := engine()), fault) as (url, requests):
        status, printed = cli("run", "exp=engine_mismatch", f"model={tiny}", f"endpoint={url}", "retries=0")
    assert status == 2 and printed.count("\n") == 3 and "keeps 4 rollouts" in printed
    (folder,) = (tmp_path / "results").iterdir()
    assert {file.name for file in folder.iterdir()} == {"config.yaml", "manifest.json", "rollouts.jsonl"}
    assert json.loads((folder / "manifest.json").read_text())["status"] == "failed"
    assert requests[0]["key"] == "Bearer sk-secret"
    assert "sk-secret" not in printed + "".join(file.read_text() for file in folder.iterdir())
    if fault == "die":
        assert cli(*shlex.split(printed.partition("python -m precision_lab")[2]))[0] == 0
        with pytest.warns(UserWarning, match="not finished"):
            tokens = pl.load_results().table("tokens").query("regime == 'engine'")
        assert_allclose(tokens.logprob_fp32, expected_of(forward, rollouts).ravel(), atol=2e-5)


@pytest.mark.parametrize("answered", [ROWS, 0])
def test_a_refusal_to_write_nan_fails_the_gate_and_is_kept(cli, tiny, engine, tmp_path, answered):
    keys = ["run", "exp=engine_mismatch", f"model={tiny}", "regimes=bf16", "fail_on=unexplained"]
    with scripted(*map(answer, engine()[:answered]), (500, b"Internal Server Error", {})) as (url, requests):
        status, printed = cli(*keys, f"endpoint={url}/sk-secret")
    (folder,) = (tmp_path / "results").iterdir()
    assert status == 1 and "gives NaN" in printed and len(requests) == 6
    assert pd.read_csv(folder / "summary.csv").nonfinite_tokens[0] == 6 - answered
    assert b"sk-secret" not in b"".join(file.read_bytes() for file in folder.rglob("*.*")) + printed.encode()
    assert cli(*keys, f"rollouts={folder / 'rollouts.jsonl'}", "out=again")[0] == 1
    assert cli("diff", "results", "again")[0] == 0
    assert "Give endpoint= again" in cli("run", f"exp={folder / 'config.yaml'}")[1]


def test_a_server_that_hangs_at_once_leaves_nothing(refusal, tiny):
    with scripted("hang") as (url, _):
        assert "timeout=" in refusal("run", "exp=engine_mismatch", f"model={tiny}", f"endpoint={url}", "timeout=0.1")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], "rollouts=FILE, endpoint=URL or sampler=REGIME"),
        (["rollouts=a", "sampler=bf16"], "both set"),
        (["rollouts=a"], "There is no file a"),
        (["endpoint=http://me:secret@HERE"], "no password"),
        (["endpoint=http://HERE/v1?key=secret"], "no password or query"),
        (["endpoint=[http://me:secret@HERE]"], "no password"),
        (["rollouts=http://me:secret@HERE"], "no URL"),
        (["endpoint=HERE"], "base URL"),
        (["sampler=bf16", "candidates=some/engine"], "another `name`"),
        (["sampler=bf16", "new_tokens=600"], "Lower new_tokens"),
    ],
)
def test_refusals(refusal, tiny, keys, message):
    with scripted("die") as (url, requests):
        keys = [key.replace("HERE", url.removeprefix("http://")) for key in keys]
        printed = refusal("run", "exp=engine_mismatch", f"model={tiny}", *keys)
    assert message in printed and "secret" not in printed and not requests


def test_a_template_that_raises_asks_nothing_of_the_server(refusal, copy_checkpoint):
    save_tokenizer(model := copy_checkpoint(), "gemma", "{{ raise_exception('No system turns') }}")
    with scripted("die") as (url, requests):
        printed = refusal("run", "exp=engine_mismatch", f"model={model}", f"endpoint={url}", "text=bundled:chats")
    assert "line 1: No system turns" in printed and not requests
