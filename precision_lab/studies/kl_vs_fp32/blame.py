"""Which tensors a candidate's KL comes from, by their scores on one batch of the text."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from precision_lab.analysis.ranking import worst
from precision_lab.data.windows import make_batches
from precision_lab.devices.compiler import Backend
from precision_lab.gradients.sensitivity import AGREEMENT, Change, errors_cancel, score_weights
from precision_lab.models.mixed import with_weights_of
from precision_lab.report.numbers import percent, scientific
from precision_lab.runs.findings import Finding
from precision_lab.streaming.programs import Programs
from precision_lab.studies.candidates import Opened
from precision_lab.studies.inputs import Inputs

_NAMED = 3


def blame_tensors(
    inputs: Inputs, candidates: Sequence[Opened], positions: pd.DataFrame, backend: Backend
) -> tuple[pd.DataFrame, list[Finding]]:
    """The table `tensors`, and a finding for each candidate. `positions` are those of their comparison."""
    original = inputs.pretrained
    # The widest batch has the shape for which the model is compiled already, and a bridged one exported.
    sample = max(make_batches(inputs.windows), key=lambda batch: batch.tokens.shape[1]).windows
    changed = [each for each in candidates if each.also_quantises or not each.is_exact(original)]
    changes = [Change(with_weights_of(each.pretrained, original)) for each in changed]
    windows = [inputs.windows[number] for number in sample]
    found = score_weights(original, windows, changes, Programs(original, backend)) if changes else []
    scores = {each.name: of_candidate for each, of_candidate in zip(changed, found, strict=True)}

    tables = {each.name: each.tensors(original, scores.get(each.name, {})) for each in candidates}
    sampled = positions[positions.window.isin(sample)]
    findings = []
    for name, table in tables.items():
        total, measured = sum(scores.get(name, {}).values()), sampled.kl[sampled.regime == name].to_numpy().mean()
        findings.append(Finding(_about(name, table, total, measured), row=name))
    return pd.concat(tables.values(), ignore_index=True), findings


def _about(name: str, tensors: pd.DataFrame, total: float, measured: float) -> str:
    if (tensors.relative_error == 0).all():
        return f"{name} holds the original's weights exactly."
    sums = f"The scores of its tensors sum to {scientific(total)} nats, where {scientific(measured)} was measured"
    if not (math.isfinite(total) and math.isfinite(measured)):
        return _by_relative_error(name, tensors)
    if total < measured / AGREEMENT:
        elsewhere = "its settings, its regime, its cache or its routing"
        return f"{_by_relative_error(name, tensors)} {sums}, so most of its KL may come from {elsewhere}."
    if errors_cancel(total, measured):
        return f"{_by_relative_error(name, tensors)} {sums}. So their errors cancel, as where AWQ has moved scale."
    most: Any = tensors.query("kl_estimate > 0.005 * @total").nlargest(_NAMED, "kl_estimate").itertuples()
    listed = ", ".join(f"{row.tensor} ({row.stored_dtype}, {row.kl_estimate / total:.0%})" for row in most)
    if not listed:
        return f"By estimate, the KL of {name} is spread thinly over its tensors."
    return f"By estimate, the largest shares of {name}'s KL come from {listed}."


def _by_relative_error(name: str, tensors: pd.DataFrame) -> str:
    most: Any = worst(tensors, tensors.relative_error, _NAMED).query("relative_error != 0").itertuples()
    listed = ", ".join(f"{row.tensor} ({row.stored_dtype}, {percent(row.relative_error)})" for row in most)
    return f"{name} lost most, relative to each tensor's norm, in {listed}."
