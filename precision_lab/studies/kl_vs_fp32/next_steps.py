"""What to run after a comparison."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from precision_lab.data.windows import Window
from precision_lab.numerics.presets import get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.questions.judge import Judged
from precision_lab.runs.verdicts import OVER_BUDGET
from precision_lab.studies.commands import check_the_weights, find_a_fix, next_step, rules_can_mend
from precision_lab.studies.find_mix.keys import MIX
from precision_lab.studies.kl_vs_fp32.keys import Config
from precision_lab.studies.more_text import ask_on_more_text, on_other_text, unsettled
from precision_lab.subjects.long_sums import long_sums_among


def next_steps(summary: pd.DataFrame, judged: Sequence[Judged], config: Config, windows: Sequence[Window]) -> list[str]:
    """The cause or the fix of a regime's fault, or else more evidence."""
    if summary.nonfinite_positions[0]:
        return [check_the_weights(config)]
    verdicts = dict(zip(config.regimes[1:], summary.verdict[1:], strict=False))
    on_an_h100 = _on_an_h100(judged[: len(config.regimes)], config)
    if any(verdict in OVER_BUDGET for verdict in verdicts.values()):
        return [_after_a_fault(verdicts, config, summary.positions[0]), *on_an_h100]
    return [*on_an_h100, *_for_more_evidence(summary, config, windows)]


def mix_them(files: pd.DataFrame, config: Config) -> list[str]:
    """For files that were all that was asked about, and that differ in size. `files` are their rows of the summary."""
    fp32, sizes = get_regime("fp32"), sorted(set(files.bytes))
    are_plain = config.regimes_used() == (fp32,) and MIX not in list(files.regime)
    if not are_plain or len(sizes) < 2 or files.nonfinite_positions.any() or len(unsettled(files, config.kl_budget)):
        return []
    size = sizes[len(sizes) // 2] if len(sizes) > 2 else sum(sizes) // 2
    limit = f"{math.ceil(size / 1e6)}MB" if size > 1e7 else str(size)
    return [
        next_step(
            "find the best mix of these files within a size",
            "find_mix",
            config,
            candidates=config.candidates,
            max_size=limit,
        )
    ]


def _after_a_fault(verdicts: dict[Regime, str], config: Config, positions: int) -> str:
    """A broken dtype has an operation at fault. The audit also names what no rule reaches, such as narrow weights."""
    faulty = [regime for regime, verdict in verdicts.items() if verdict in OVER_BUDGET]
    broken = [regime for regime in faulty if verdicts[regime] == "broken" and not regime.recipes]
    mendable = list(filter(rules_can_mend, faulty))
    if broken or not mendable:
        return next_step("find the operation at fault", "activation_audit", config, regimes=broken or faulty)
    base, keys = mendable[0], {}
    if base.wide_format.name in [regime.name for regime in faulty]:  # to leave a layer unquantised would not be enough
        keys["promote_to"] = "fp32"
    return find_a_fix(base, config, positions, **keys)


def _for_more_evidence(summary: pd.DataFrame, config: Config, windows: Sequence[Window]) -> list[str]:
    regimes = list(config.regimes[1:])
    keys: dict[str, Any] = {"regimes": regimes or ["fp32"]}
    if config.candidates:
        keys = (keys if regimes else {}) | {"candidates": config.candidates}
    if len(rows := unsettled(summary, config.kl_budget)):
        return [ask_on_more_text("kl_vs_fp32", config, rows, windows, **keys)]
    if config.candidates:
        return [on_other_text("kl_vs_fp32", config, **keys)]
    purpose = "see how near each regime comes to overflowing"
    return [next_step(purpose, "activation_audit", config, regimes=regimes)] if regimes else []


def _on_an_h100(judged: Sequence[Judged], config: Config) -> list[str]:
    long_sums = long_sums_among(reason for row in judged for reason in row.verdict.reasons)
    regimes = [get_regime(reason.on_h100) for reason in long_sums]
    purpose = "add the FP8 sums as an H100 does, which takes far longer"
    return [next_step(purpose, "kl_vs_fp32", config, regimes=regimes)] if regimes else []
