import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from precision_lab.analysis.paired import Gap, paired_gap, paired_units
from precision_lab.gradients.sensitivity import errors_cancel
from precision_lab.numerics.sites import fold_layers
from precision_lab.report.numbers import megabytes, scientific
from precision_lab.report.tables import Cells, by_column
from precision_lab.runs.findings import Finding
from precision_lab.runs.store import RunFolder
from precision_lab.studies.find_mix import llama_quantize
from precision_lab.studies.find_mix.keys import MIX, Config
from precision_lab.studies.find_mix.menu import Choice, Menu

_TYPES_FILE = "tensor_types.txt"


@dataclass(frozen=True)
class Contest:
    """The mix against the closest of the files that fit, on the unseen text. Both are rows of the summary."""

    mix: Any
    file: Any | None
    gap: Gap | None  # the file's KL less the mix's
    is_one_file: bool

    @classmethod
    def of(cls, summary: pd.DataFrame, positions: pd.DataFrame, max_size: int, *, is_one_file: bool) -> "Contest":
        *files, mix = summary.itertuples()
        rows: list[Any] = files
        fitting = [row for row in rows if row.bytes <= max_size and math.isfinite(row.kl_mean)]
        if not fitting:
            return cls(mix, None, None, is_one_file)
        file = min(fitting, key=lambda row: row.kl_mean)
        of_file, of_mix = (positions[positions.regime == name] for name in (file.regime, MIX))
        units, _ = paired_units(of_mix.document.to_numpy(), of_mix.window.to_numpy())
        return cls(mix, file, paired_gap(of_file.kl.to_numpy() - of_mix.kl.to_numpy(), units), is_one_file)

    @property
    def mix_wins(self) -> bool:
        if self.file is None:
            return math.isfinite(self.mix.kl_mean)
        return not self.is_one_file and self.mix.kl_mean < self.file.kl_mean


def answer(contest: Contest, tensors: pd.DataFrame, config: Config) -> list[str]:
    mix, file, limit = contest.mix, contest.file, f"{megabytes(config.max_size or 0)} MB"
    figures = f"{megabytes(mix.bytes)} MB and has a mean KL of {scientific(mix.kl_mean)} nats"
    if file is None and not contest.mix_wins:
        return [f"Nothing within {limit} gives finite logits. To find out why, give these files to exp=kl_vs_fp32."]
    if file is None:
        opening = f"No file fits in {limit}, but a mix does. It takes {figures} on {config.verify_text}."
    elif contest.mix_wins:
        opening = (
            f"The best mix within {limit} takes {figures} on {config.verify_text}. That is "
            f"{1 - mix.kl_mean / file.kl_mean:.0%} less than {file.regime}, the closest file that fits."
        )
    else:
        opening = (
            f"Take {file.regime}, at {megabytes(file.bytes)} MB and a mean KL of {scientific(file.kl_mean)} nats on "
            f"{config.verify_text}. No mix within {limit} was found that is closer."
        )
        return [Finding(opening, row=file.regime)]
    return [Finding(opening, row=MIX), _about_types(tensors)]


def display(summary: pd.DataFrame) -> pd.DataFrame:
    def column(row: Any) -> Cells:
        return {
            "MB": megabytes(row.bytes),
            "bits a weight": f"{row.bits_per_weight:.3g}",
            "KL mean, unseen text": scientific(row.kl_mean),
            ("KL mean", "95% interval"): f"{scientific(row.kl_mean_low)} to {scientific(row.kl_mean_high)}",
            "top-1 flips": f"{row.top1_flips:,} of {row.positions:,}",
            "sum of scores, search text": scientific(row.kl_estimate),
        }

    return by_column({str(row.regime): column(row) for row in summary.itertuples()})


def about_limits(contest: Contest, header: int, config: Config) -> list[str]:
    """What the size and the KL leave out. `header` is that of the largest GGUF file, or 0."""
    sentences, limit = [], config.max_size or 0
    best = contest.mix if contest.mix_wins else contest.file
    if best and header and best.bytes + header > limit:
        weights = math.floor((limit - header) / 1e3)
        sentences.append(
            f"With its header the file takes {megabytes(best.bytes + header)} MB. "
            f"For a whole file within {megabytes(limit)} MB, give max_size={weights / 1e3:.10g}MB."
        )
    if not config.text.lower().startswith("bundled:") and config.verify_text.lower().startswith("bundled:"):
        sentences.append("These KLs are not on your own text. Give more of it as verify_text=.")
    return sentences


def cautions(contest: Contest, summary: pd.DataFrame) -> list[str]:
    files: list[Any] = list(summary[summary.regime != MIX].itertuples())
    sentences = [
        f"The errors of {file.regime}'s tensors cancel one another, as where AWQ has moved scale between them. "
        "They will not mix well with those of another file."
        for file in files
        if errors_cancel(file.kl_estimate, file.kl_mean)
    ]
    if contest.mix_wins and contest.file and contest.gap and not contest.gap.low > 0:
        sentences.append(f"A paired test does not tell the mix from {contest.file.regime}. Give a longer verify_text.")
    return sentences


def about_other_sizes(mixes: pd.DataFrame) -> list[str]:
    others = [row for row in mixes.itertuples() if row.regime != MIX]
    rows: list[Any] = others
    listed = ", ".join(f"{scientific(row.kl_mean)} nats at {megabytes(row.bytes)} MB" for row in rows)
    return [f"The best mixes of other sizes have {listed}."] if others else []


def how_to_build(menu: Menu, choice: Choice, tensors: pd.DataFrame, folder: RunFolder) -> Finding:
    """It writes the file that the command reads."""
    host = menu.files[menu.host(choice)].name
    if not all(menu.files[file].pretrained.source.ggufs for file in choice):
        return _by_source("Next, take each tensor from this file:", tensors, host)
    entries = llama_quantize.entries_of(menu, choice)
    matrices = llama_quantize.importance_matrices(entries)
    if len(matrices) > 1:
        return _by_source(
            "These files were made with different importance matrices, and llama-quantize takes only one. "
            "Make them with the same one, or else take each tensor from this file:",
            tensors,
            host,
        )
    folder.write(_TYPES_FILE, llama_quantize.types_file(entries).encode())
    unquantised = llama_quantize.unquantised_file(menu)
    needs = [f"{unquantised} is the unquantised GGUF"] if unquantised == llama_quantize.STAND_IN else []
    needs += [f"{matrix.name} is the files' importance matrix" for matrix in matrices]
    sentence = f"Next, build it, where {' and '.join(needs)}:" if needs else "Next, build it:"
    return Finding(sentence, llama_quantize.command(entries, folder.path / _TYPES_FILE, unquantised))


def notes(config: Config) -> list[str]:
    return [
        f"The tensors were chosen by their scores on {config.text}, from one backward pass. Every KL here but "
        f"kl_estimate was then measured on {config.verify_text}. A better mix may exist.",
    ]


def _about_types(tensors: pd.DataFrame) -> str:
    shares = tensors.groupby("stored_dtype").elements.sum().sort_values(ascending=False) / tensors.elements.sum()
    listed = ", ".join(f"{share:.0%} {dtype}" for dtype, share in shares.items() if share >= 0.005)
    return f"Its weights are {listed}."


def _by_source(sentence: str, tensors: pd.DataFrame, host: str) -> Finding:
    """The `host` is named last, for all the rest."""
    others = tensors[tensors.source != host].groupby("source", sort=False).tensor
    lines = [f"{name}: {', '.join(fold_layers(names))}" for name, names in others]
    return Finding(sentence, "\n".join([*lines, f"{host}: {'all the rest' if lines else 'all'}"]))
