"""The errors of two runs, position by position, where they read the same tokens.

Some documents are far harder than others. That widens each run's own interval, and cancels between a pair.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from precision_lab.analysis.intervals import BLOCK, mean_interval
from precision_lab.runs.results import Run

_PLACE = ["regime", "window", "position"]
_FEWEST_BLOCKS = 5  # fewer would too often all rise by chance
_ONE_WAY = 10  # windows move one way if those that rise gain this many times what the others lose


@dataclass(frozen=True)
class Paired:
    """One row's error at each position that both runs scored. Its figure is the `power`th root of their mean."""

    windows: np.ndarray
    old: np.ndarray
    new: np.ndarray
    power: int = 1

    def direction(self, margin: float) -> int:
        """1 if the figure rose by more than the share `margin`, -1 if it fell so, and otherwise 0."""
        factor = (1 + margin) ** self.power
        if _rises(self.windows, self.old, self.new, factor):
            return 1
        return -1 if _rises(self.windows, self.new, self.old, factor) else 0


def _rises(windows: np.ndarray, before: np.ndarray, after: np.ndarray, factor: float) -> bool:
    """Whether the 95% interval of the ratio of the means lies above `factor`.

    It must over blocks of positions, which a spike at one token does not pass. One rounding can also shift a whole
    window, so it must over windows too. A fault that spares most windows would never pass that, and is told from
    noise by its direction: next to nothing falls.
    """
    excess = after - factor * before
    if not excess.mean() > 0:
        return False
    _, firsts, numbers = np.unique(windows, return_index=True, return_inverse=True)
    blocks = np.cumsum((np.arange(len(windows)) - firsts[numbers]) % BLOCK == 0)
    if blocks[-1] < _FEWEST_BLOCKS or not mean_interval(excess, blocks)[0] > 0:
        return False
    gains = np.bincount(numbers, after - before)
    is_one_way = gains[gains > 0].sum() > _ONE_WAY * -gains[gains < 0].sum()
    return bool(is_one_way or mean_interval(excess, windows)[0] > 0)


def read_the_same_tokens(old: Run, new: Run) -> bool:
    return _share(old, new, "sha256")


def pair_positions(old: Run, new: Run) -> dict[tuple[str, str], Paired]:
    """By the name of a row and the column of its figure. It is empty where the runs share no position."""
    if "positions" in old.tables and "positions" in new.tables:
        if read_the_same_tokens(old, new):
            return _by_row("kl_mean", _joined(old, new, _kl))
        if _share(old, new, "content_sha256"):
            return _by_row("kl_mean", _while_alike(_joined(old, new, _kl)))
    if "tokens" in old.tables and "tokens" in new.tables and read_the_same_tokens(old, new):
        return _by_row("logprob_rmse", _joined(old, new, _squared_error), power=2)
    return {}


def _share(old: Run, new: Run, digest: str) -> bool:
    was, now = (run.manifest.get("text", {}).get(digest) for run in (old, new))
    return bool(was) and was == now


def _kl(run: Run) -> pd.DataFrame:
    return run.table("positions").rename(columns={"kl": "error"}).filter([*_PLACE, "error", "token_id", "nll_fp32"])


def _squared_error(run: Run) -> pd.DataFrame:
    tokens = run.table("tokens").rename(columns={"rollout": "window", "step": "position"})
    return tokens[_PLACE].assign(error=(tokens.logprob - tokens.logprob_fp32) ** 2)


def _joined(old: Run, new: Run, errors_of: Callable[[Run], pd.DataFrame]) -> pd.DataFrame:
    return errors_of(old).merge(errors_of(new), on=_PLACE, suffixes=("_old", "_new"), sort=True)


def _while_alike(joined: pd.DataFrame) -> pd.DataFrame:
    """Of one text that was cut in two ways: each window, up to the first token at which the runs part."""
    if "token_id_old" in joined:
        is_alike = joined.token_id_old == joined.token_id_new
    else:  # with no tokens stored, the reference's own loss tells
        is_alike = (joined.nll_fp32_old - joined.nll_fp32_new).abs() < 1e-3
    return joined[is_alike.groupby([joined.regime, joined.window]).cummin()]


def _by_row(column: str, joined: pd.DataFrame, power: int = 1) -> dict[tuple[str, str], Paired]:
    return {
        (str(name), column): Paired(rows.window.to_numpy(), rows.error_old.to_numpy(), rows.error_new.to_numpy(), power)
        for name, rows in joined.groupby("regime", observed=True)
    }
