"""A random gradient of the logits whose covariance is their Fisher information, pulled back through the head.

To second order, a change Δ in the logits costs ½·Δᵀ(diag p − p·pᵀ)Δ of KL. That is the mean of ½(g·Δ)² over any g with
that matrix for its covariance. The gradient of a sampled token's log-probability is one such g, but it is nearly zero
at most positions and huge at a few. With a random sign ξ for each token, g = √p·ξ − p·Σ√p·ξ is another, and steadier.

The vocabulary goes by in slices. Each sum is over the tokens so far, with p normalised over those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Slice(NamedTuple):
    """The reference's logits for some tokens, as [positions, tokens]."""

    logits: Any
    p: Any
    earlier: Any  # [positions, 1]: the probability that is left to the slices before it


class Pulled(NamedTuple):
    """Each field has a row for each position."""

    log_total: Any
    signed: Any  # Σ√p·ξ
    of_signed: Any  # √p·ξ, pulled back to the hidden states
    of_p: Any  # p, likewise

    @classmethod
    def empty(cls, positions: int, width: int) -> "Pulled":
        column, states = np.zeros((positions, 1), np.float32), np.zeros((positions, width), np.float32)
        return cls(column - np.inf, column, states, states)

    def including(self, head: Callable[[Any], Any], hidden: Any, signs: Any) -> tuple["Pulled", Slice]:
        """`head` gives one more slice of logits from `hidden`, and `signs` has a 1 or a −1 for each."""
        logits, pull = jax.vjp(head, hidden)
        log_total = jnp.logaddexp(self.log_total, jax.nn.logsumexp(logits, -1, keepdims=True))
        root, earlier_root = jnp.exp((logits - log_total) / 2), jnp.exp((self.log_total - log_total) / 2)
        this = Slice(logits, root * root, earlier_root * earlier_root)
        pulled = Pulled(
            log_total,
            earlier_root * self.signed + (root * signs).sum(-1, keepdims=True),
            earlier_root * self.of_signed + pull(root * signs)[0],
            this.earlier * self.of_p + pull(this.p)[0],
        )
        return pulled, this

    def gradient(self) -> Any:
        return self.of_signed - self.signed * self.of_p


class Moments(NamedTuple):
    """Of a change in the logits, under p. For a change that the head itself makes, they give the cost with no draw."""

    mean: Any
    mean_square: Any

    @classmethod
    def empty(cls, positions: int) -> "Moments":
        return cls(*np.zeros((2, positions, 1), np.float32))

    def including(self, reference: Slice, logits: Any) -> "Moments":
        change = logits - reference.logits
        return Moments(
            reference.earlier * self.mean + (reference.p * change).sum(-1, keepdims=True),
            reference.earlier * self.mean_square + (reference.p * change * change).sum(-1, keepdims=True),
        )

    def kl(self) -> Any:
        """At each position."""
        return np.maximum(self.mean_square - self.mean**2, 0)[:, 0] / 2
