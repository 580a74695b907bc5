"""How a regime's choice of experts differs from the reference's, in one layer."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# What became of a token. `TIED` is rerouted too: the regime's router could not tell two experts apart.
SAME, REROUTED, TIED, NONFINITE = range(4)


def margins(logits: jax.Array, active: int) -> jax.Array:
    """The router's logit for the last expert that it takes, less that for the first that it passes over."""
    padded = jnp.pad(logits.astype(jnp.float32), [(0, 0), (0, 0), (0, 1)], constant_values=-jnp.inf)
    best, _ = jax.lax.top_k(padded, active + 1)
    return best[..., -2] - best[..., -1]


def fates(reference: jax.Array, experts: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For use under jit: each token's fate, and its margin. Both have its experts in rising order."""
    margin, differs = margins(logits, experts.shape[-1]), (experts != reference).any(-1)
    cases = [~(logits < jnp.inf).all(-1), differs & (margin == 0), differs]
    return jnp.select(cases, [NONFINITE, TIED, REROUTED], SAME).astype(jnp.int8), margin


def is_rerouted(fate: np.ndarray) -> np.ndarray:
    return (fate == REROUTED) | (fate == TIED)


def summarise(fate: np.ndarray, margin: np.ndarray) -> dict[str, Any]:
    """`rerouted_share` is of all positions. Margins are the reference's, in logits.

    A router with a logit of NaN or +inf makes no choice to speak of, so one such position makes the share NaN.
    """
    rerouted, nonfinite = margin[is_rerouted(fate)], int((fate == NONFINITE).sum())
    return {
        "positions": len(fate),
        "nonfinite_positions": nonfinite,
        "rerouted": len(rerouted),
        "rerouted_by_tie": int((fate == TIED).sum()),
        "rerouted_share": math.nan if nonfinite else len(rerouted) / len(fate),
        "margin_median": float(np.median(margin)),
        "rerouted_margin_median": float(np.median(rerouted)) if len(rerouted) else math.nan,
        "rerouted_margin_max": float(rerouted.max()) if len(rerouted) else math.nan,
    }
