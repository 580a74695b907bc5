from collections.abc import Mapping, Sequence

import pandas as pd
from tokenizers import Tokenizer

from precision_lab.analysis.budgets import BROKEN_KL
from precision_lab.analysis.divergence import summarise
from precision_lab.analysis.verdicts import about_fusion
from precision_lab.evaluation.programs import Programs
from precision_lab.evaluation.regime_sources import compare_regimes
from precision_lab.evaluation.residence import placed
from precision_lab.evaluation.staged_subject import StagedSubject
from precision_lab.numerics.presets import fused_twin, get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.candidates import Opened, open_candidates
from precision_lab.studies.inputs import Inputs, describe_plan, open_any_inputs, open_inputs
from precision_lab.studies.kl_vs_fp32.candidates import with_candidates
from precision_lab.studies.kl_vs_fp32.findings import display, findings
from precision_lab.studies.kl_vs_fp32.keys import Config
from precision_lab.studies.kl_vs_fp32.routing import about_routing, with_routing


def run(config: Config, context: Context) -> Outcome:
    asked = config.model, config.text_spec, config.seq_len
    inputs: Inputs = open_inputs(*asked) if config.candidates else open_any_inputs(*asked, context.backend)
    candidates = open_candidates(config.candidates, inputs)
    outcome = compare(inputs, config.regimes, context, candidates, store_tokens=config.store_tokens)
    return with_candidates(outcome, inputs, config.regimes, candidates) if candidates else outcome


def compare(
    inputs: Inputs,
    regimes: Sequence[Regime],
    context: Context,
    candidates: Sequence[Opened] = (),
    *,
    store_tokens: bool,
) -> Outcome:
    model, programs = placed(inputs.pretrained, context.backend), Programs(inputs.pretrained, context.backend)
    positions, layers, routing = compare_regimes(
        model, inputs.windows, regimes, programs, context.progress, candidates=candidates, routed=True
    )
    run_in = [*regimes, *(candidate.regime for candidate in candidates)]
    summary = with_routing(summarise(positions), positions).assign(emulated=list(map(context.backend.emulates, run_in)))
    if store_tokens:
        positions = _spell(positions, inputs.tokenizer)
    else:  # the predictions would give the text away too
        positions = positions.drop(columns=["token_id", "top1_id", "top1_id_fp32"])
    subject = StagedSubject(model, inputs.windows, programs)
    fusion = _about_fusion(subject, dict(zip(regimes, summary.kl_mean[: len(regimes)], strict=True)))
    return Outcome(
        tables={"summary": summary, "positions": positions, "layers": layers}
        | ({} if routing is None else {"routing": routing}),
        display=display(summary),
        findings=findings(summary, layers) + fusion + about_routing(summary, routing),
        identity=inputs.identity | describe_plan(model, inputs.windows, context.backend, len(run_in), routed=True),
    )


def _about_fusion(subject: StagedSubject, kl: Mapping[Regime, float]) -> list[str]:
    """Where `bf16` or `fp16` is broken and FP32 is not, fused kernels may well be sound."""
    broken = [regime for regime in kl if not kl[regime] < BROKEN_KL and kl[get_regime("fp32")] == 0]
    twins = {regime: twin for regime in broken if (twin := fused_twin(regime))}
    return [
        about_fusion(regime.name, "broken", twin.name, "not", f"The mean KL is {error:.3g}")
        for (regime, twin), error in zip(twins.items(), subject.errors(list(twins.values())), strict=True)
        if error < BROKEN_KL
    ]


def _spell(positions: pd.DataFrame, tokenizer: Tokenizer) -> pd.DataFrame:
    ids = positions.token_id.unique().tolist()
    spellings = tokenizer.decode_batch([[token] for token in ids], skip_special_tokens=False)
    return positions.assign(token=positions.token_id.map(dict(zip(ids, spellings, strict=True))))
