import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from precision_lab.analysis.ranking import worst
from precision_lab.analysis.rollouts import ENGINE, REFERENCE, as_trainers, by_position, by_probability, summarise
from precision_lab.data.redaction import without_path
from precision_lab.data.rollouts import NOT_GIVEN, Rollout, windows_of
from precision_lab.data.windows import describe_windows
from precision_lab.errors import Advice, InputError
from precision_lab.report.numbers import count_of
from precision_lab.report.tables import by_column
from precision_lab.runs.store import CONFIG, ROLLOUTS
from precision_lab.runs.verdicts import trips, verdicts_of
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.regime_sources import Candidate
from precision_lab.streaming.residence import placed
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.candidates import Opened, open_candidates
from precision_lab.studies.commands import next_step
from precision_lab.studies.engine_mismatch import findings
from precision_lab.studies.engine_mismatch.causes import about_long_rope
from precision_lab.studies.engine_mismatch.collecting import generate, kept_in, open_prompts, open_saved
from precision_lab.studies.engine_mismatch.expectations import Expectations, expectations_of
from precision_lab.studies.engine_mismatch.judging import judge, with_verdict
from precision_lab.studies.engine_mismatch.keys import Config
from precision_lab.studies.engine_mismatch.misreadings import check_reading
from precision_lab.studies.engine_mismatch.scoring import score
from precision_lab.studies.inputs import Inputs, about_decoding, describe_plan

_WORST, _CONTEXT = 20, 16  # tokens


def run(config: Config, context: Context) -> Outcome:
    if not (config.rollouts or config.endpoint or config.sampler):
        raise InputError("Name the engine to measure: rollouts=FILE, endpoint=URL or sampler=REGIME.")
    if config.rollouts:
        inputs, rollouts = open_saved(config, config.rollouts, context.backend)
    else:
        inputs, rollouts = open_prompts(config, context.backend), []
    candidates = open_candidates(config.candidates, inputs)
    programs = Programs(inputs.pretrained, context.backend)
    programs.check(*config.rows)  # before the engine is put to work
    expectations = expectations_of(config, candidates)
    context.backend.certify({fmt for source in expectations.extra_sources for fmt in source.regime.formats})
    if config.rollouts:
        return _measure(config, context, inputs, programs, candidates, expectations, rollouts)

    halved, file = replace(context, progress=lambda share: context.progress(share / 2)), context.folder.path / ROLLOUTS
    coming = generate(config, inputs, halved)
    try:
        for rollout in kept_in(file, coming) if config.store_tokens else coming:
            rollouts.append(rollout)
        return _measure(config, halved, inputs, programs, candidates, expectations, rollouts)
    except BaseException as error:
        if file.exists():
            step = _again(config, context.folder.path, "score what it has")
            kept = count_of(len(rollouts), "rollout")
            error.add_note(Advice(f"The run is unfinished. {file} keeps {kept}. {step}"))
        elif rollouts and not config.store_tokens:
            error.add_note(Advice("No rollout is kept, since store_tokens=false."))
        raise


def _measure(
    config: Config,
    context: Context,
    inputs: Inputs,
    programs: Programs,
    candidates: Sequence[Opened],
    expectations: Expectations,
    rollouts: Sequence[Rollout],
) -> Outcome:
    unplaced_nans = sum(each.unplaced_nans for each in rollouts)
    if not any((each.logprobs != NOT_GIVEN).any() for each in rollouts):
        if unplaced_nans:
            return _nothing_but_nans(config, inputs, rollouts, unplaced_nans)
        raise InputError("No token of these rollouts has a log-probability. Ask the engine for them.")
    model, others = placed(inputs.pretrained, context.backend), [*candidates, *expectations.extra_sources]
    scores = score(model, programs, rollouts, config.rows, others, context.progress, config.temperature)
    judgement = judge(scores.logprobs, expectations.all, unplaced_nans, config.names_a_precision)

    def rescore(altered: Sequence[Rollout], temperature: float) -> pd.Series:
        exact = judgement.best.expectation.exact
        files: list[Candidate] = [each for each in others if each.name == exact]
        return score(model, programs, altered, config.rows[:1], files, temperature=temperature).logprobs[exact]

    if not config.sampler:
        bos = inputs.pretrained.text_config.get("bos_token_id")
        check_reading(scores, judgement, rollouts, rescore, bos if isinstance(bos, int) else None)
    logprobs = scores.logprobs.drop(columns=[each.name for each in expectations.extra_sources])
    summary = with_verdict(summarise(logprobs), judgement)
    tokens = logprobs.melt(value_name="logprob", ignore_index=False).join(logprobs[REFERENCE].rename("logprob_fp32"))
    tables = {
        "summary": summary,
        "trainers": as_trainers(logprobs, config.clip),
        "worst_tokens": _worst_tokens(logprobs, rollouts, inputs.tokenizer if config.store_tokens else None),
        "by_position": by_position(logprobs),
        "by_probability": by_probability(logprobs),
        "tokens": tokens.reset_index(),
    }
    windows = windows_of(rollouts)
    text = describe_windows(windows, inputs.identity["text"]["name"]) | {"scored_tokens": len(logprobs)}
    identity = inputs.identity_with(**text) | describe_plan(
        model, windows, context.backend, len(config.rows) + len(others)
    )
    again = functools.partial(_again, config, context.folder.path)
    set_otherwise = [each.name for each in candidates if each.other_settings]
    switch = inputs.pretrained.oracle and inputs.pretrained.oracle.switches_at
    long_rope = about_long_rope(scores.logprobs, judgement.best, rollouts, switch) if switch else None
    answer, step = findings.answer(config, scores.logprobs, judgement, again, set_otherwise, long_rope)
    return Outcome(
        tables=tables,
        display=findings.display(summary, tables["trainers"], config.clip),
        brief=findings.brief(summary),
        answer=answer,
        cautions=[
            *findings.omissions(rollouts, len(logprobs)),
            *(remark for each in candidates for remark in each.remarks()),
        ],
        next_steps=[step],
        notes=[
            *findings.details(tables["trainers"], tables["worst_tokens"], config.clip),
            *(about_decoding(inputs.pretrained) if config.sampler else []),
            findings.method(judgement.best, config.temperature),
        ],
        identity=identity | ({"candidates": {each.name: each.identity() for each in candidates}} if candidates else {}),
        gate_tripped=trips(verdicts_of(tables), config.fail_on),
    )


def _nothing_but_nans(config: Config, inputs: Inputs, rollouts: Sequence[Rollout], nans: int) -> Outcome:
    """The server refused every answer, so there is a verdict and no token to score."""
    row = {"regime": ENGINE, "tokens": 0, "logprob_rmse": np.nan, "nonfinite_tokens": nans, "verdict": "unexplained"}
    tables = {"summary": pd.DataFrame([row])}
    answer, step = findings.of_nans(config, placed=0, tokens=0, nans=nans)
    return Outcome(
        tables=tables,
        display=by_column({ENGINE: {"verdict": "unexplained", "non-finite tokens": f"{nans:,}"}}),
        answer=answer,
        cautions=findings.omissions(rollouts, 0),
        next_steps=[step],
        identity=inputs.identity,
        gate_tripped=trips(verdicts_of(tables), config.fail_on),
    )


def _again(config: Config, folder: Path, purpose: str, **keys: Any) -> str:
    """A next step that scores the same rollouts, or where they are not kept, makes them again."""
    if config.store_tokens and not config.rollouts:
        unset = dict.fromkeys(config.changed(["endpoint", "sampler", "max_tokens"]))
        unset |= dict.fromkeys(config.changed(["encoding"]), "utf-8")  # which was that of the prompts
        keys = {**unset, "rollouts": str(folder / ROLLOUTS), **keys}
    elif config.endpoint and config.endpoint != without_path(config.endpoint):
        keys = {"endpoint": "YOUR_URL", **keys}
    return next_step(purpose, str(folder / CONFIG), **keys)


def _worst_tokens(logprobs: pd.DataFrame, rollouts: Sequence[Rollout], tokenizer: Tokenizer | None) -> pd.DataFrame:
    """With no `tokenizer`, they are given by their places alone."""
    table = pd.DataFrame({"logprob": logprobs[ENGINE], "logprob_fp32": logprobs[REFERENCE]}).reset_index()
    table["error"] = table.logprob - table.logprob_fp32
    table = worst(table, table.error.abs(), _WORST).reset_index(drop=True)
    if not tokenizer:
        return table
    places = zip(table.rollout, table.step, strict=True)
    so_far = [np.append(rollouts[n].prompt, rollouts[n].tokens[: step + 1]).tolist() for n, step in places]
    return table.assign(
        token_id=[tokens[-1] for tokens in so_far],
        token=tokenizer.decode_batch([tokens[-1:] for tokens in so_far], skip_special_tokens=False),
        context=tokenizer.decode_batch([tokens[-1 - _CONTEXT : -1] for tokens in so_far], skip_special_tokens=False),
    )
