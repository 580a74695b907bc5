import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from precision_lab.analysis.divergence import summarise
from precision_lab.analysis.knapsack import best_within
from precision_lab.analysis.paired import neighbours
from precision_lab.errors import InputError
from precision_lab.gradients.sensitivity import Change, Scores, score_weights
from precision_lab.models.mixed import with_weights_of
from precision_lab.models.staged import count_parameters, weights_of
from precision_lab.numerics.presets import get_regime
from precision_lab.progress import announce
from precision_lab.report.numbers import megabytes
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.regime_sources import Candidate, compare_regimes
from precision_lab.streaming.residence import placed
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.candidates import open_candidates
from precision_lab.studies.find_mix import findings
from precision_lab.studies.find_mix.keys import MIX, Config
from precision_lab.studies.find_mix.menu import Choice, Menu
from precision_lab.studies.inputs import describe_plan
from precision_lab.studies.kl_vs_fp32.candidates import ABOUT_SIZES, about_gguf, about_model, about_quirks
from precision_lab.studies.kl_vs_fp32.ranking import ranked
from precision_lab.studies.unseen_text import open_two_texts

_OTHER_SIZES = (0.1, 0.35, 0.65)  # of the way from the smallest mix to the largest file, for the curve


def run(config: Config, context: Context) -> Outcome:
    if len(config.candidates) < 2:
        raise InputError("find_mix needs two or more quantised files, as in candidates=q4_0.gguf,q8_0.gguf.")
    if config.max_size is None:
        raise InputError("find_mix needs the most that the weights may take, as in max_size=105MB.")
    inputs, unseen, about_unseen = open_two_texts(config, config.verify_text, context.backend)
    original, files = inputs.pretrained, open_candidates(config.candidates, inputs)
    menu = Menu.of(original, files)
    sizes = menu.sizes()
    if config.max_size < (least := int(sizes.min(1).sum())):
        raise InputError(
            f"The smallest mix of these files takes {megabytes(least)} MB ({least:,} bytes), which is over max_size. "
            "Raise it, or add a smaller file."
        )

    def half_of_the_work(share: float) -> None:
        context.progress(share / 2)

    model, programs, fp32 = placed(original, context.backend), Programs(original, context.backend), get_regime("fp32")
    changes = [Change(with_weights_of(file.pretrained, original)) for file in files]
    scores = score_weights(model, inputs.windows, changes, programs, half_of_the_work)
    errors = menu.errors(scores)
    choices = _choices(errors, sizes, config.max_size)

    announce("measuring the files and the mixes")
    # Nothing here asks for the weights' own errors, which a candidate would otherwise note as they are read.
    measured = [Candidate(file.name, file.model.unwatched, fp32) for file in files]
    measured += [Candidate(name, menu.model(choice), fp32) for name, choice in choices.items()]
    positions = compare_regimes(model, unseen, [fp32], programs, half_of_the_work, candidates=measured).positions

    every_row = {file.name: np.full(len(sizes), number) for number, file in enumerate(files)} | choices
    table = _with_sizes(summarise(positions), every_row, errors, sizes, count_parameters(weights_of(original).values()))
    names = [*(file.name for file in files), MIX]
    summary = table[table.regime.isin(names)].reset_index(drop=True)
    mixes = table[table.regime.isin(list(choices))].sort_values("bytes", ignore_index=True)
    pairs = neighbours(positions[positions.regime.isin(names)])
    tensors = _tensors(menu, choices[MIX], scores)
    contest = findings.Contest.of(summary, positions, config.max_size, is_one_file=_is_one_file(choices[MIX], errors))
    building = findings.how_to_build(menu, choices[MIX], tensors, context.folder) if contest.mix_wins else None
    return Outcome(
        tables={"summary": summary, "mixes": mixes, "tensors": tensors, "neighbours": pairs},
        display=findings.display(summary),
        brief=ranked(table[table.regime.isin(["fp32", *names])], pairs),
        answer=findings.answer(contest, tensors, config),
        cautions=[
            *findings.cautions(contest, summary),
            *findings.about_limits(contest, max(file.header_bytes for file in files), config),
            *about_quirks(files),
            *about_model(inputs.identity["model"]),
        ],
        details=findings.about_other_sizes(mixes),
        next_steps=[building] if building else [],
        notes=[*findings.notes(config), ABOUT_SIZES, *about_gguf(files)],
        identity=inputs.identity
        | describe_plan(model, unseen, context.backend, 1 + len(measured))
        | {"verify_text": about_unseen, "candidates": {file.name: file.identity() for file in files}},
    )


def _choices(errors: np.ndarray, sizes: np.ndarray, max_size: int) -> dict[str, Choice]:
    """The mix that was asked for, and those of some other sizes where they are other mixes."""
    choices = {MIX: best_within(errors, sizes, max_size)}
    least, most = sizes.min(1).sum(), sizes.sum(0).max()
    for share in _OTHER_SIZES:
        choice = best_within(errors, sizes, round(least + share * (most - least)))
        if not any(np.array_equal(choice, other) for other in choices.values()):
            choices[f"{MIX} of {_total(sizes, choice):,} bytes"] = choice
    return choices


def _total(values: np.ndarray, choice: Choice) -> float:
    return values[np.arange(len(values)), choice].sum().item()


def _is_one_file(choice: Choice, errors: np.ndarray) -> bool:
    """Files often hold some of the very same tensors, which then have the same scores."""
    chosen = errors[np.arange(len(errors)), choice]
    return bool((errors == chosen[:, None]).all(0).any())


def _with_sizes(
    summary: pd.DataFrame, choices: Mapping[str, Choice], errors: np.ndarray, sizes: np.ndarray, parameters: int
) -> pd.DataFrame:
    """The first row is FP32's."""
    stored = np.array([4 * parameters, *(_total(sizes, choices[name]) for name in summary.regime[1:])])
    estimates = [0, *(_total(errors, choices[name]) for name in summary.regime[1:])]
    return summary.assign(
        bytes=stored,
        bits_per_weight=8 * stored / parameters,
        kl_estimate=pd.Series(estimates).replace(math.inf, math.nan),
    )


def _tensors(menu: Menu, choice: Choice, scores: Sequence[Scores]) -> pd.DataFrame:
    def estimate(group: int, file: int, path: str) -> float:
        its_weights = menu.its_weights[file]
        return sum(scores[file].get(weight, 0) for weight in menu.groups[group] if its_weights[weight].path == path)

    return pd.DataFrame(
        {
            "scope": weight.scope or weight.path,
            "tensor": tensor.name,
            "source": menu.files[file].name,
            "stored_dtype": tensor.dtype,
            "elements": math.prod(weight.shape),
            "bytes": tensor.stored_bytes,
            "kl_estimate": estimate(group, file, menu.its_weights[file][weight].path),
        }
        for group, file in enumerate(choice)
        for weight, tensor in menu.tensors(group, file).items()
    )
