import math
from collections.abc import Sequence

import pandas as pd
from tokenizers import Tokenizer

from precision_lab.analysis.budgets import Limits
from precision_lab.data.sizes import WINDOW_TOKENS
from precision_lab.questions.compare import compare
from precision_lab.questions.judge import Judged
from precision_lab.runs.verdicts import trips, verdicts_of
from precision_lab.streaming.headroom import GaugedPrograms, can_overflow
from precision_lab.streaming.residence import placed
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.candidates import Opened, open_candidates, with_fused_readings
from precision_lab.studies.inputs import Inputs, describe_plan, open_inputs
from precision_lab.studies.kl_vs_fp32.answer import about_long_sums, answer, brief, cautions, closeness
from precision_lab.studies.kl_vs_fp32.candidates import about_model, with_candidates
from precision_lab.studies.kl_vs_fp32.findings import details, display, notes
from precision_lab.studies.kl_vs_fp32.keys import Config
from precision_lab.studies.kl_vs_fp32.next_steps import next_steps
from precision_lab.studies.kl_vs_fp32.routing import about_routing, with_routing
from precision_lab.studies.kl_vs_fp32.views import against_bits, along_the_window, with_spans
from precision_lab.subjects.staged import StagedSubject
from precision_lab.wording.verdicts import about_caches, about_fusion, in_words


def run(config: Config, context: Context) -> Outcome:
    inputs = open_inputs(config.model, config.text_spec, config.seq_len, backend=context.backend)
    candidates = with_fused_readings(open_candidates(config.candidates, inputs), inputs)
    outcome = _compared(config, inputs, context, candidates)
    if candidates:
        outcome = with_candidates(outcome, inputs, config, candidates, context.backend)
    if config.view == "bits":
        return against_bits(outcome, inputs.pretrained, config.regimes)
    if config.view == "positions":
        return along_the_window(outcome)
    if max(len(window.text) for window in inputs.windows) > WINDOW_TOKENS:
        return with_spans(outcome)
    return outcome


def _compared(config: Config, inputs: Inputs, context: Context, candidates: Sequence[Opened]) -> Outcome:
    regimes, budget = config.regimes, config.kl_budget
    gauged = regimes[0] if any(can_overflow(regime) and not regime.fused for regime in regimes) else None
    model = placed(inputs.pretrained, context.backend)
    programs = GaugedPrograms(inputs.pretrained, context.backend, gauged)
    limits = Limits(budget, config.headroom)
    compared = compare(StagedSubject(model, inputs.windows, programs, limits, context.progress, candidates), regimes)
    rows, positions = compared.rows, compared.tables["positions"]
    summary = with_routing(compared.tables["summary"], positions)
    summary = _with_verdicts(summary.assign(emulated=[context.backend.emulates(row.regime) for row in rows]), rows)
    if config.store_tokens:
        positions = _spell(positions, inputs.tokenizer)
    else:  # the predictions would give the text away too
        positions = positions.drop(columns=["token_id", "top1_id", "top1_id_fp32"])
    tables = {**compared.tables, "summary": summary, "positions": positions}
    of_regimes, layers = summary[: len(regimes)], tables["layers"]
    return Outcome(
        tables=tables,
        display=display(summary),
        brief=brief(summary),
        answer=[*answer(of_regimes, rows, layers, budget), *about_fusion(rows), *closeness(of_regimes)],
        cautions=[
            *cautions(summary, rows, budget),
            *about_long_sums(rows, summary),
            *about_caches([row.regime for row in rows], summary.regime),
            *about_model(inputs.identity["model"]),
        ],
        details=[*details(summary, layers, budget), *about_routing(summary, tables.get("routing"))],
        next_steps=next_steps(summary, rows, config, inputs.windows),
        notes=notes(summary, budget),
        identity=inputs.identity | describe_plan(model, inputs.windows, context.backend, len(rows), routed=True),
        gate_tripped=trips(verdicts_of(tables), config.fail_on),
    )


def _with_verdicts(summary: pd.DataFrame, rows: Sequence[Judged]) -> pd.DataFrame:
    peaks = [row.measurement.peak for row in rows]
    return summary.assign(
        verdict=[row.verdict.name for row in rows],
        reason=[in_words(row.verdict.reasons) for row in rows],
        peak=[peak.size if peak else math.nan for peak in peaks],
        peak_scope=pd.Series([peak and peak.scope for peak in peaks], dtype="str"),
        peak_op=pd.Series([peak and peak.op for peak in peaks], dtype="str"),
        headroom=[peak.headroom if peak else math.nan for peak in peaks],
    )


def _spell(positions: pd.DataFrame, tokenizer: Tokenizer) -> pd.DataFrame:
    ids = positions.token_id.unique().tolist()
    spellings = tokenizer.decode_batch([[token] for token in ids], skip_special_tokens=False)
    return positions.assign(token=positions.token_id.map(dict(zip(ids, spellings, strict=True))))
