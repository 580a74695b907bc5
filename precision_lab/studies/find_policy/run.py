import functools
import math
from collections.abc import Mapping, Sequence

import pandas as pd

from precision_lab.analysis.budgets import Limits
from precision_lab.errors import InputError
from precision_lab.models.staged import StagedModel, layer_of
from precision_lab.numerics.formats import get_format
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rules import Rule
from precision_lab.numerics.sites import Site, fold_layers
from precision_lab.profiling.costs import Costs
from precision_lab.progress import announce
from precision_lab.questions.fixes import Fix, find_fix
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.residence import placed
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.find_policy import findings, stacks
from precision_lab.studies.find_policy.keys import Config
from precision_lab.studies.find_policy.stacks.fix import CheckpointFix, Inexpressible, Translation
from precision_lab.studies.inputs import describe_plan
from precision_lab.studies.unseen_text import open_two_texts
from precision_lab.subjects.staged import StagedSubject
from precision_lab.subjects.subject import Evidence
from precision_lab.wording import fixes as wording

_REGIME_FILE = "regime.yaml"


def run(config: Config, context: Context) -> Outcome:
    inputs, unseen, about_unseen = open_two_texts(config, config.verify_text, context.backend)
    model, programs = placed(inputs.pretrained, context.backend), Programs(inputs.pretrained, context.backend)
    limits, to = Limits(config.kl_budget), get_format(config.promote_to)
    if not any(map(config.base.narrows, programs.sites)):
        raise InputError(
            f"No operation is narrower than FP32 in {config.base.name}. Choose another, such as base=fp16."
        )
    subject = StagedSubject(model, inputs.windows, programs, limits, lambda share: context.progress(0.3 * share))

    @functools.cache
    def offers_for(regime: Regime) -> Mapping[str, Translation | Inexpressible]:
        if regime.rules == config.base.rules:
            return {}
        return stacks.translate(CheckpointFix(inputs.pretrained, config.base, regime, programs.sites))

    def on_unseen_text(regimes: Sequence[Regime]) -> Evidence:
        """One pass serves what each stack makes of the fix too."""
        context.progress(0.5)
        announce("verifying the fix")
        translations = [offer for offer in offers_for(regimes[-1]).values() if isinstance(offer, Translation)]
        table = stacks.measure(
            model, unseen, regimes, translations, programs, lambda share: context.progress(share / 5)
        )
        ran_in = {regime.name: regime for regime in [*regimes, *(each.regime for each in translations)]}
        return Evidence(subject.measurements(table, [ran_in[name] for name in table.regime]))

    fix = find_fix(subject, config.base, to, on_unseen_text)
    summary = wording.summary_of(fix, "kl_mean")
    ranking = _ranking(fix, programs.sites, model)
    rules = _describe(fix.parts, programs.sites, model, fix.costs).assign(format=config.promote_to)
    in_stacks = _in_stacks(offers_for(fix.regime), fix)
    context.folder.write(_REGIME_FILE, fix.regime.to_yaml().encode())
    tables = {"summary": summary, "ranking": ranking, "rules": rules, "tight": fix.tight, "stacks": in_stacks}
    if fix.scores:
        tables["tensors"] = _tensors(fix, model)
    kinds = _layers_by_kind(fix.parts, programs.sites, model)
    widens_cache = any(part.role == "kv_cache" for part in fix.parts)
    return Outcome(
        tables=tables,
        display=wording.display(fix, summary, config.kl_budget, label="KL mean", seen="text", unit="token"),
        brief=findings.brief(fix, summary, config.kl_budget),
        answer=findings.answer(summary, ranking, rules, config, kinds, widens_cache=widens_cache),
        cautions=findings.cautions(summary, fix.tight, in_stacks, config),
        next_steps=findings.next_steps(in_stacks, config, context.folder.path / _REGIME_FILE),
        notes=findings.notes(in_stacks, config),
        identity=inputs.identity
        | describe_plan(model, unseen, context.backend, len(fix.rows) + len(fix.variants))
        | {"verify_text": about_unseen, "regimes": [row.regime.to_dict() for row in fix.rows]},
    )


def _ranking(fix: Fix, sites: Sequence[Site], model: StagedModel) -> pd.DataFrame:
    worst_first = sorted(fix.caused, key=lambda part: -fix.caused[part])
    scored = {piece.part for piece in fix.scores}
    return _describe(worst_first, sites, model, fix.costs).assign(
        kl_alone=pd.Series([fix.caused[part] for part in worst_first], dtype=float).replace(math.inf, math.nan),
        is_estimate=[part in scored for part in worst_first],
    )


def _tensors(fix: Fix, model: StagedModel) -> pd.DataFrame:
    scores = {piece.site: score for piece, score in fix.scores.items() if piece.site}
    return pd.DataFrame(
        {
            "scope": site.scope,
            "module": model.module_name(site.scope),
            "elements": fix.costs.weights[site],
            "kl_estimate": math.nan if math.isinf(score) else score,
            "is_promoted": any(part.matches(site) for part in fix.parts),
        }
        for site, score in sorted(scores.items(), key=lambda item: -item[1])
    )


def _layers_by_kind(parts: Sequence[Rule], sites: Sequence[Site], model: StagedModel) -> dict[str, int]:
    """For each role, and each scope within a layer, the number of layers in which `parts` widen it."""
    layers: dict[str, set[tuple[str, int]]] = {}
    for part in parts:
        for site in filter(part.matches, sites):
            before, number, after = layer_of(model, site.scope)
            of_kind = layers.setdefault(part.role or after.lstrip(".") or before, set())
            if number is not None:
                of_kind.add((before, number))
    return {kind: len(of_kind) for kind, of_kind in layers.items()}


def _in_stacks(offers: Mapping[str, Translation | Inexpressible], fix: Fix) -> pd.DataFrame:
    variants = {variant.regime.name: variant for variant in fix.variants}

    def row(offer: Translation | Inexpressible) -> tuple[float, bool, float, str, str, str]:
        if isinstance(offer, Inexpressible):
            return math.nan, False, math.nan, offer.reason, "", ""
        found = variants[offer.regime.name]
        assert found.held_out
        bits = offer.bits_per_weight or fix.costs.bits_per_multiplied_weight(offer.regime)
        return found.held_out.measurement.error, found.meets_budget, bits, offer.remarks, offer.language, offer.code

    columns = ["stack", "kl_mean", "meets_budget", "bits_per_weight", "remarks", "language", "code"]
    table = pd.DataFrame([(stack, *row(offer)) for stack, offer in offers.items()], columns=columns)
    return table.astype({"meets_budget": bool})


def _describe(parts: Sequence[Rule], sites: Sequence[Site], model: StagedModel, costs: Costs) -> pd.DataFrame:
    rows = [
        (part.selector, _modules(part, sites, model), costs.flop_share(part), costs.weight_share(part.matches))
        for part in parts
    ]
    return pd.DataFrame(rows, columns=["part", "modules", "flop_share", "weight_share"])


def _modules(part: Rule, sites: Sequence[Site], model: StagedModel) -> str:
    """Where a part lies, in the checkpoint's names. What is no module there is given by the one around it."""
    names = []
    for site in filter(part.matches, sites):
        inner = next((scope for scope in reversed(site.lineage) if model.module_name(scope)), "")
        rest = site.scope.removeprefix(inner).lstrip(".")
        names.append(f"{model.module_name(inner)} ({rest})" if inner and rest else model.module_name(inner) or rest)
    return ", ".join(fold_layers(names))
