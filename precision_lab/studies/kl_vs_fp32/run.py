from collections.abc import Sequence

import pandas as pd
from tokenizers import Tokenizer

from precision_lab.analysis.divergence import summarise
from precision_lab.analysis.verdicts import grade
from precision_lab.evaluation.audit import about_fusion
from precision_lab.evaluation.judge import judge
from precision_lab.evaluation.programs import Programs
from precision_lab.evaluation.regime_sources import compare_regimes
from precision_lab.evaluation.residence import placed
from precision_lab.evaluation.staged_subject import StagedSubject, about_kl
from precision_lab.evaluation.subjects import Measurement
from precision_lab.runs.verdicts import trips, verdicts_of
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.candidates import Opened, open_candidates
from precision_lab.studies.inputs import Inputs, describe_plan, open_any_inputs, open_inputs
from precision_lab.studies.kl_vs_fp32.candidates import about_quantised_model, with_candidates
from precision_lab.studies.kl_vs_fp32.findings import display, findings, next_steps, notes
from precision_lab.studies.kl_vs_fp32.keys import ComparisonConfig, Config
from precision_lab.studies.kl_vs_fp32.routing import about_routing, with_routing


def run(config: Config, context: Context) -> Outcome:
    asked = config.model, config.text_spec, config.seq_len
    inputs: Inputs = open_inputs(*asked) if config.candidates else open_any_inputs(*asked, context.backend)
    candidates = open_candidates(config.candidates, inputs)
    outcome = compare(config, inputs, context, candidates)
    return with_candidates(outcome, inputs, config.regimes, candidates) if candidates else outcome


def compare(config: ComparisonConfig, inputs: Inputs, context: Context, candidates: Sequence[Opened] = ()) -> Outcome:
    regimes, budget = config.regimes, config.kl_budget
    model, programs = placed(inputs.pretrained, context.backend), Programs(inputs.pretrained, context.backend)
    positions, layers, routing = compare_regimes(
        model, inputs.windows, regimes, programs, context.progress, candidates=candidates, routed=True
    )
    run_in = [*regimes, *(candidate.regime for candidate in candidates)]
    summary = with_routing(summarise(positions), positions).assign(emulated=list(map(context.backend.emulates, run_in)))
    if config.store_tokens:
        positions = _spell(positions, inputs.tokenizer)
    else:  # the predictions would give the text away too
        positions = positions.drop(columns=["token_id", "top1_id", "top1_id_fp32"])
    subject = StagedSubject(model, inputs.windows, programs)
    summary = _with_verdicts(summary, subject.measurements(summary, run_in), budget)
    tables = {"summary": summary, "positions": positions, "layers": layers}
    broken = {regime: each for regime, each in zip(regimes, summary.verdict, strict=False) if each == "broken"}
    fusion = about_fusion(
        subject, broken, lambda twins: [(grade(kl, budget), about_kl(kl)) for kl in subject.errors(twins)]
    )
    return Outcome(
        tables=tables | ({} if routing is None else {"routing": routing}),
        display=display(summary),
        findings=[
            *findings(summary, layers, budget),
            *fusion.values(),
            *about_routing(summary, routing),
            *about_quantised_model(inputs.identity["model"]),
        ],
        next_steps=next_steps(summary, config),
        notes=notes(summary, budget),
        identity=inputs.identity | describe_plan(model, inputs.windows, context.backend, len(run_in), routed=True),
        gate_tripped=trips(verdicts_of(tables), config.fail_on),
    )


def _with_verdicts(summary: pd.DataFrame, measurements: Sequence[Measurement], budget: float) -> pd.DataFrame:
    verdicts = [judge(each, budget).name for each in measurements]
    return summary.assign(verdict=verdicts, reason=[" ".join(each.doubts) for each in measurements])


def _spell(positions: pd.DataFrame, tokenizer: Tokenizer) -> pd.DataFrame:
    ids = positions.token_id.unique().tolist()
    spellings = tokenizer.decode_batch([[token] for token in ids], skip_special_tokens=False)
    return positions.assign(token=positions.token_id.map(dict(zip(ids, spellings, strict=True))))
