import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from precision_lab.analysis.budgets import Limits
from precision_lab.analysis.massive import Largest, largest_entries
from precision_lab.analysis.verdicts import tightest
from precision_lab.data.windows import Window, make_batches
from precision_lab.models.staged import StagedModel, stage_of
from precision_lab.numerics.regime import Regime
from precision_lab.questions.audit import Audit, audit
from precision_lab.runs.verdicts import trips, verdicts_of
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.residence import placed
from precision_lab.streaming.stages import run_stages
from precision_lab.studies.activation_audit.findings import answer, brief, cautions, display, next_steps, notes
from precision_lab.studies.activation_audit.keys import Config
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.inputs import describe_plan, open_inputs, with_modules
from precision_lab.subjects.staged import StagedSubject
from precision_lab.wording.operations import as_stored, audit_columns
from precision_lab.wording.verdicts import about_caches


def run(config: Config, context: Context) -> Outcome:
    inputs = open_inputs(config.model, config.text_spec, config.seq_len, backend=context.backend)
    regimes = config.regimes
    model, programs = placed(inputs.pretrained, context.backend), Programs(inputs.pretrained, context.backend)
    limits = Limits(config.kl_budget, config.headroom)
    subject = StagedSubject(model, inputs.windows, programs, limits, lambda share: context.progress(0.8 * share))
    audits = [
        dataclasses.replace(found, operations=with_modules(found.operations.copy(), inputs.pretrained))
        for found in audit(subject, regimes)
    ]
    summary = pd.DataFrame(map(_row, audits))
    by_regime = pd.concat([as_stored(found.operations) for found in audits], keys=summary.regime)
    operations = by_regime.reset_index("regime").reset_index(drop=True)
    massive = _massive(model, inputs.tokenizer, subject.sample, regimes[0], programs, store_tokens=config.store_tokens)
    context.progress(0.2)

    lengths, limit = [len(window.text) for window in inputs.windows], inputs.pretrained.max_positions
    return Outcome(
        tables={"summary": summary, "operations": operations, "peaks": _peaks(operations, model), "massive": massive},
        display=display(summary),
        brief=brief(summary),
        answer=answer(audits, config.kl_budget),
        cautions=[*cautions(audits, config.kl_budget), *about_caches(regimes, [each.name for each in regimes])],
        next_steps=next_steps(summary, audits, config, inputs.windows),
        notes=notes(audits, massive, lengths, limit),
        identity=inputs.identity | describe_plan(model, inputs.windows, context.backend, len(regimes)),
        gate_tripped=trips(verdicts_of({"summary": summary}), config.fail_on),
    )


def _row(found: Audit) -> dict[str, Any]:
    together = found.cause.together
    left = together.left if together else math.nan
    return {**found.measurement.figures, **audit_columns(found), "kl_if_all_promoted": left}


def _peaks(table: pd.DataFrame, model: StagedModel) -> pd.DataFrame:
    """For each regime and layer, the operation nearest its ceiling."""
    layer = table.scope.map({scope: getattr(stage_of(model, scope), "scope", scope) for scope in table.scope.unique()})
    groups = table.assign(layer=layer).groupby(["regime", "layer"], sort=False)
    rows = [row for _, rows in groups if (row := tightest(rows)) is not None]
    columns = ["regime", "layer", "scope", "op", "format", "peak", "headroom"]
    return pd.DataFrame(rows, columns=columns).reset_index(drop=True)


def _massive(
    model: StagedModel,
    tokenizer: Tokenizer,
    windows: Sequence[Window],
    fp32: Regime,
    programs: Programs,
    *,
    store_tokens: bool,
) -> pd.DataFrame:
    batches, rows = make_batches(windows), []
    measure, stack = programs.compile("largest", largest_entries, fp32), programs.compile("stack", _stacked, fp32)
    found = [
        [measure(stream.hidden, stage.side_of(b).positions) for b, stream in zip(batches, streams[fp32], strict=True)]
        for stage, streams in run_stages(model, programs, [fp32], batches)
    ]
    by_batch = jax.device_get([stack(by_stage) for by_stage in zip(*found, strict=True)])
    for (i, stage), (batch, largest) in itertools.product(enumerate(model.stages), zip(batches, by_batch, strict=True)):
        for row, rank in np.argwhere(largest.is_massive[i, : len(batch.windows)]):
            entry = {name: field[i, row, rank].item() for name, field in largest._asdict().items()}
            token = tokenizer.decode([stage.side_of(batch).tokens[row, entry["position"]]], skip_special_tokens=False)
            rows.append({"scope": stage.scope, "window": batch.windows[row], "token": token, **entry})
    columns = ["scope", "window", "position", "channel", "value", "median_abs", *(["token"] if store_tokens else [])]
    return pd.DataFrame(rows, columns=columns)


def _stacked(by_stage: Sequence[Largest]) -> Largest:
    return jax.tree.map(lambda *fields: jnp.stack(fields), *by_stage)
