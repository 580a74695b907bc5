"""How far two sets of logits lie apart, position by position, without ever holding a whole row.

The device reduces each slice of the vocabulary to a few numbers, in FP32. The host joins the slices
in float64, by the chain rule: KL is that between the slices' masses, plus the mean KL within them.

The textbook Σ p·(log p − log q) is half noise at 1e-6. So centre the logit difference c under p; then
KL = log(1 + Σ p·(eᶜ − 1 − c)), a sum of terms that are never negative and never cancel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax, logsumexp

from precision_lab.devices.instructions import VALUES_IN_CACHE
from precision_lab.numerics.extremes import maximum, ordered

TOP = 5


class Profile(NamedTuple):
    """One set of logits within one slice. Each field has a leading axis of positions."""

    top_logits: Any  # the largest, in falling order
    top_tokens: Any
    mass: Any  # Σ exp(logit − largest)
    target_logit: Any  # −inf if the slice does not hold the target
    is_finite: Any


class Contrast(NamedTuple):
    """A regime's logits against the reference's within one slice, under the reference's p there."""

    profile: Profile
    centre: Any  # the mean difference, as rounded
    drift: Any  # what that rounding left of it
    excess: Any  # Σ p·(eᶜ − 1 − c)
    logit_at_reference_top: Any


def tempered(logits: jax.Array, temperature: jax.Array) -> jax.Array:
    """As engines and trainers do, it widens them first."""
    return logits.astype(jnp.promote_types(logits.dtype, jnp.float32)) / temperature


def profile(logits: jax.Array, targets: jax.Array, first_token: Any = 0) -> Profile:
    """Reduces `logits` [positions, tokens], which belong to the tokens from `first_token` on."""
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    top_logits, top_tokens = top(logits, TOP)
    # x − x is NaN unless x is finite, which lets one pass both sum and check.
    mass = (jnp.exp(logits - top_logits[:, :1]) + (logits - logits)).sum(-1)
    places = targets - first_token
    holds_target = (places >= 0) & (places < logits.shape[1])
    target_logit = jnp.where(holds_target, _pick(logits, places), -jnp.inf)
    return Profile(top_logits, top_tokens + first_token, mass, target_logit, jnp.isfinite(mass))


def contrast(
    reference: jax.Array, base: Profile, logits: jax.Array, profile: Profile, first_token: Any = 0
) -> Contrast:
    """Reduces `logits` against `reference`. Their profiles are `profile` and `base`."""
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    reference = reference.astype(logits.dtype)
    log_p = (reference - base.top_logits[:, :1]) - jnp.log(base.mass)[:, None]
    p = jnp.exp(log_p)
    difference = logits - reference
    centre = (p * difference).sum(-1)
    # Knuth's two-sum recovers what the subtraction lost, which matters under a large common shift.
    seen = difference + reference
    centred = (difference - centre[:, None]) + ((logits - seen) - (reference - (seen - difference)))
    return Contrast(
        profile,
        centre,
        (p * centred).sum(-1),
        _weighted_excess(p, log_p, centred, jnp).sum(-1),
        _pick(logits, base.top_tokens[:, 0] - first_token),
    )


def unchanged(base: Profile) -> Contrast:
    """The reference against itself."""
    zeros = np.zeros_like(base.mass)
    return Contrast(base, zeros, zeros, zeros, base.top_logits[:, 0])


@np.errstate(all="ignore")
def join(bases: Sequence[Profile], contrasts: Sequence[Contrast]) -> dict[str, np.ndarray]:
    """Metrics for each position, from its slices in order. Floats are NaN where a logit is not finite.

    `kl` is KL(reference ‖ regime) and `nll` the target's negative log-probability, both in nats.
    `flip` says that the top token differs, and `tied_flip` that the regime gave the reference's choice
    the very same logit. `tie` says that its two best logits are equal, flip or no flip. `margin` is
    the reference's lead over its runner-up, in logits. `top5_overlap` is a share of five.
    """
    base, other = _Slices(bases), _Slices([c.profile for c in contrasts])
    centre, drift, excess, at_reference_top = (
        np.stack([np.asarray(c[field], np.float64) for c in contrasts], axis=1) for field in range(1, 5)
    )
    textbook = other.log_masses - base.log_masses - centre
    log_ratio = np.where(excess < 1, np.log1p(drift + excess), textbook)  # log Σ p·eᶜ
    within = np.maximum(log_ratio - drift, 0)

    log_weights = base.log_masses - base.log_total[:, None]
    weights, shifts = np.exp(log_weights), centre + log_ratio
    shifts -= (weights * shifts).sum(1, keepdims=True)
    between = _centred_kl(weights, log_weights, shifts)

    is_finite = base.is_finite & other.is_finite
    flip = is_finite & (other.top_tokens[:, 0] != base.top_tokens[:, 0])
    overlap = (base.top_tokens[:, :, None] == other.top_tokens[:, None, :]).any(2).mean(1)
    reference_choice = np.take_along_axis(at_reference_top, base.best_slice[:, None], axis=1)[:, 0]
    return {
        "finite": is_finite,
        "kl": np.where(is_finite, between + (weights * within).sum(1), np.nan),
        "flip": flip,
        "tied_flip": flip & (reference_choice == other.top_logits[:, 0]),
        "tie": is_finite & (other.top_logits[:, 0] == other.top_logits[:, 1]),
        "margin": np.where(base.is_finite, base.top_logits[:, 0] - base.top_logits[:, 1], np.nan),
        "top5_overlap": np.where(is_finite, overlap, np.nan),
        "nll": other.nll,
        "nll_fp32": base.nll,
        "top1_id": np.where(other.is_finite, other.top_tokens[:, 0], -1),
        "top1_id_fp32": np.where(base.is_finite, base.top_tokens[:, 0], -1),
    }


@np.errstate(all="ignore")
def row_divergences(reference: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """KL(reference ‖ logits) in nats, for float64 rows that the host holds whole. NaN where a logit is not finite."""
    kl, step = np.empty(len(reference)), max(VALUES_IN_CACHE // reference.shape[1], 1)
    for rows in (slice(start, start + step) for start in range(0, len(kl), step)):
        log_p, difference = log_softmax(reference[rows], axis=1), logits[rows] - reference[rows]
        p = np.exp(log_p)
        centred = difference - (p * difference).sum(1, keepdims=True)
        kl[rows] = np.where(np.isfinite(difference).all(1), _centred_kl(p, log_p, centred), np.nan)
    return kl


class _Slices:
    """One set of logits, put together from its profiles."""

    def __init__(self, profiles: Sequence[Profile]) -> None:
        tops, tokens, masses, targets, finite = (list(map(np.asarray, field)) for field in zip(*profiles, strict=True))
        peaks = np.stack([top[:, 0] for top in tops], axis=1).astype(np.float64)
        self.is_finite = np.all(finite, axis=0)
        self.best_slice = peaks.argmax(1)
        self.log_masses = peaks + np.log(np.stack(masses, axis=1).astype(np.float64))
        self.log_total = logsumexp(self.log_masses, axis=1)
        target_logit = np.max(targets, axis=0)
        self.nll = np.where(self.is_finite & np.isfinite(target_logit), self.log_total - target_logit, np.nan)
        candidates = np.concatenate(tops, axis=1).astype(np.float64)
        order = np.argsort(-candidates, axis=1, kind="stable")[:, :TOP]  # among equals, the lowest token
        self.top_logits = np.take_along_axis(candidates, order, axis=1)
        self.top_tokens = np.take_along_axis(np.concatenate(tokens, axis=1), order, axis=1)


def _centred_kl(p: np.ndarray, log_p: np.ndarray, c: np.ndarray) -> np.ndarray:
    excess = _weighted_excess(p, log_p, c, np).sum(1)
    is_small = excess < 1
    return np.log1p(excess) if is_small.all() else np.where(is_small, np.log1p(excess), logsumexp(log_p + c, axis=1))


def _weighted_excess(p: Any, log_p: Any, c: Any, xp: Any) -> Any:
    """p·(eᶜ − 1 − c): by its series where that would cancel, and with no 0·∞ where p underflows."""
    series = 1.0
    for k in range(8, 2, -1):
        series = 1 + series * (c * (1 / k))
    return xp.where(abs(c) < 0.5, p * (0.5 * c * c * series), xp.exp(log_p + c) - p * (1 + c))


def _pick(logits: jax.Array, places: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, places[:, None], axis=1, mode="clip")[:, 0]


def top(logits: jax.Array, count: int, run: int = 32) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`, which under strict options sorts whole rows. The best tokens lie in the best runs."""
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % run)), constant_values=-jnp.inf)
    runs = padded.reshape(len(logits), -1, run)
    best_runs = jnp.sort(_places_of_largest(maximum(runs, [2]), count), axis=1)
    candidates = jnp.take_along_axis(runs, best_runs[:, :, None], axis=1).reshape(len(logits), -1)
    places = _places_of_largest(candidates, count)
    tokens = jnp.take_along_axis(best_runs, places // run, axis=1) * run + places % run
    return jnp.take_along_axis(candidates, places, axis=1), tokens


def _places_of_largest(rows: jax.Array, count: int) -> jax.Array:
    """Among equals, the first."""
    places = jnp.arange(rows.shape[1], dtype=jnp.int32)

    def strike(keys: jax.Array, step: None) -> tuple[jax.Array, jax.Array]:
        place = jax.lax.argmax(keys, 1, jnp.int32)
        return jnp.where(places == place[:, None], np.iinfo(np.int32).min, keys), place

    return jax.lax.scan(strike, ordered(rows), length=min(count, rows.shape[1]))[1].T
