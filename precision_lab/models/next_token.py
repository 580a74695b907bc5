"""The mean next-token loss of any model family."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from precision_lab.data.windows import NO_TARGET
from precision_lab.models.staged import Architecture, Head, Stream, Weights, forward
from precision_lab.numerics.sites import Site
from precision_lab.transforms.autocast import survey_of
from precision_lab.transforms.markers import scope


def next_token_loss(model: Architecture, weights: Weights, stream: Stream, targets: jax.Array) -> jax.Array:
    """Nats for each position that has a target."""
    return mean_cross_entropy(forward(model, weights, stream), targets)


def head_loss(head: Head, rows: jax.Array, hidden: jax.Array, targets: jax.Array) -> jax.Array:
    return mean_cross_entropy(head(hidden, rows), targets)


def mean_cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    with scope("loss", role="loss"):
        # The logits are read once, so that their cotangent is rounded once, as after an explicit upcast.
        shifted = logits - jax.lax.stop_gradient(logits).max(-1, keepdims=True)
        chosen = jnp.take_along_axis(shifted, jnp.maximum(targets, 0)[..., None], -1)[..., 0]
        cross_entropy = jnp.log(jnp.exp(shifted).sum(-1)) - chosen
        has_target = targets != NO_TARGET
        return jnp.where(has_target, cross_entropy, 0).sum() / jnp.maximum(has_target.sum(), 1)


def with_loss_sites(sites: Iterable[Site]) -> list[Site]:
    logits, targets = jax.ShapeDtypeStruct((1, 2), np.float32), jax.ShapeDtypeStruct((1,), np.int32)
    return [*sites, *survey_of(mean_cross_entropy, logits, targets).sites]
