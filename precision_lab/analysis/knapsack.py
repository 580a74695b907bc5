"""Choosing among items whose errors roughly add up: what to mend for an error, and what to buy for a size."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

import numpy as np

Item = TypeVar("Item", bound=Hashable)


def cheap_cover(errors: Mapping[Item, float], prices: Mapping[Item, float], allowance: float) -> set[Item]:
    """Items to mend, so that the errors of the rest sum to at most `allowance`.

    Those with the most error for their price go first. The last may make some of them needless, and those are put back.

    >>> sorted(cheap_cover({"a": 1, "b": 8, "c": 1}, prices={"a": 1, "b": 10, "c": 5}, allowance=2))
    ['b']
    """
    chosen, left = [], sum(errors.values())
    for item in sorted(errors, key=lambda item: -errors[item] / prices[item]):
        if left > allowance and errors[item] > 0:
            chosen.append(item)
            left -= errors[item]
    for item in sorted(chosen, key=lambda item: -prices[item]):
        if left + errors[item] <= allowance:
            chosen.remove(item)
            left += errors[item]
    return set(chosen)


@np.errstate(divide="ignore", invalid="ignore")
def best_within(errors: np.ndarray, sizes: np.ndarray, most: int) -> np.ndarray:
    """For each row of [items, options], an option. Their sizes sum to at most `most`, and their errors to little.

    It starts from the smallest, which must fit. It then keeps making the swap that saves the most error for each byte,
    among those that still fit.

    >>> best_within(np.array([[9.0, 1.0], [4.0, 3.0]]), sizes=np.array([[1, 3], [1, 2]]), most=4)
    array([1, 0])
    """
    rows, choice = np.arange(len(errors)), np.lexsort((errors, sizes))[:, 0]
    while True:
        saved, added = errors[rows, choice, None] - errors, sizes - sizes[rows, choice, None]
        is_open = (saved > 0) & (added <= most - sizes[rows, choice].sum())
        if not is_open.any():
            return choice
        worth = np.where(is_open, saved / np.maximum(added, 0), -1)
        row, option = np.unravel_index(worth.argmax(), worth.shape)
        choice[row] = option
