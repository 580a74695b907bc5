"""What a run with candidates adds: their sizes, the tensors that lost most, and faults in their scales."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from precision_lab.analysis.paired import neighbours
from precision_lab.devices.compiler import Backend
from precision_lab.models.staged import count_parameters, weights_of
from precision_lab.models.stored.tensors import UNQUANTISED
from precision_lab.numerics.regime import Regime
from precision_lab.profiling.costs import count_weights
from precision_lab.report.numbers import megabytes
from precision_lab.runs.verdicts import tripping, verdicts_of
from precision_lab.studies.base import Outcome
from precision_lab.studies.candidates import Opened
from precision_lab.studies.inputs import Inputs
from precision_lab.studies.kl_vs_fp32.blame import blame_tensors
from precision_lab.studies.kl_vs_fp32.findings import display
from precision_lab.studies.kl_vs_fp32.keys import Config
from precision_lab.studies.kl_vs_fp32.next_steps import mix_them
from precision_lab.studies.kl_vs_fp32.ranking import about_files, about_pairs, ranked
from precision_lab.studies.scale_faults import about_scales
from precision_lab.wording.verdicts import joined

ABOUT_SIZES = (
    "A size is that of the weights as stored, in MB of 10⁶ bytes. A file is larger by its header, which in GGUF holds "
    "the tokenizer."
)


def with_candidates(
    outcome: Outcome, inputs: Inputs, config: Config, candidates: Sequence[Opened], backend: Backend
) -> Outcome:
    costs = count_weights(inputs.pretrained)
    parameters = count_parameters(weights_of(inputs.pretrained).values())

    def size_in(regime: Regime) -> tuple[float, int]:
        bits = costs.bits_per_weight(regime, parameters)
        return bits, round(bits * parameters / 8)

    sizes = [
        *map(size_in, config.regimes),
        # A recipe quantises a candidate's weights anew, whatever its file holds.
        *(size_in(c.regime) if c.regime.quantises_weights else (c.bits_per_weight, c.stored_bytes) for c in candidates),
    ]
    bits, stored = zip(*sizes, strict=True)
    summary = outcome.tables["summary"].assign(bits_per_weight=bits, bytes=stored)
    tensors, losses = blame_tensors(inputs, candidates, outcome.tables["positions"], backend)
    faults = [sentence for candidate in candidates for sentence in about_scales(candidate, inputs.pretrained)]
    needs_mending = faults or any(each.other_settings or each.fused_from for each in candidates)
    pairs = neighbours(outcome.tables["positions"].query("regime != 'fp32'"))
    files = summary[len(config.regimes) :]
    on_files = about_files(files, pairs, outcome.tables["layers"], config.kl_budget)
    return dataclasses.replace(
        outcome,
        tables={**outcome.tables, "summary": summary, "tensors": tensors, "neighbours": pairs},
        display=display(summary),
        brief=ranked(summary, pairs),
        answer=outcome.answer
        if summary.nonfinite_positions[0]
        else [*on_files, *_about_headers(candidates), *outcome.answer],
        cautions=[*outcome.cautions, *about_quirks(candidates), *faults, *_about_gate(summary, config.fail_on)],
        details=[*about_pairs(pairs), *outcome.details, *losses],
        next_steps=[] if needs_mending else [*mix_them(files, config), *outcome.next_steps],
        notes=[*outcome.notes, ABOUT_SIZES, *about_gguf(candidates)],
        identity={**outcome.identity, "candidates": {each.name: each.identity() for each in candidates}},
    )


def about_model(identity: Mapping[str, Any]) -> list[str]:
    """A sentence if the reference itself is quantised."""
    if not (narrow := [dtype for dtype in identity["stored_dtypes"] if dtype not in UNQUANTISED]):
        return []
    return [
        f"The model is stored in {', '.join(narrow)}, so fp32 is its decoded weights, with no quantised activations or "
        f"cache. To see what quantising lost, give the original as model=, with candidates={identity['name']}.",
    ]


def about_quirks(candidates: Sequence[Opened]) -> list[str]:
    """Files of one maker share their quirks, which are told once."""
    alike: dict[tuple[str, ...], list[Opened]] = {}
    for candidate in candidates:
        alike.setdefault(tuple(dataclasses.replace(candidate, name="").remarks()), []).append(candidate)
    sentences = []
    for first, *others in alike.values():
        name = f"Each of {joined([each.name for each in (first, *others)])}" if others else first.name
        sentences += dataclasses.replace(first, name=name).remarks()
    return sentences


def _about_headers(candidates: Sequence[Opened]) -> list[str]:
    header = max(candidate.header_bytes for candidate in candidates)
    return [f"MB counts the weights. A GGUF file has {megabytes(header)} MB more, in its header."] if header else []


def _about_gate(summary: pd.DataFrame, fail_on: str | None) -> list[str]:
    """The printed table of files has no verdicts."""
    at_fault = tripping(verdicts_of({"summary": summary}), fail_on)
    listed = ", ".join(f"{name} ({verdict})" for name, verdict in at_fault.items())
    return [f"fail_on={fail_on} stops at {listed}."] if at_fault else []


def about_gguf(candidates: Sequence[Opened]) -> list[str]:
    if not any(candidate.pretrained.source.ggufs for candidate in candidates):
        return []
    return [
        "A GGUF file's weights are decoded and multiplied in its regime. llama.cpp's own kernels also round "
        "activations, which adds to the KL: exp=engine_mismatch measures a running server."
    ]
