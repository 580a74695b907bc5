"""A loss's backward pass in any regime. Its weight and activation gradients stay on the device."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from precision_lab.analysis.ranges import scope_of_overflow
from precision_lab.analysis.underflow import Spectra, Spectrum
from precision_lab.devices.mesh import whole
from precision_lab.gradients.counting import realised_counts, spectra_of
from precision_lab.numerics.dtypes import at_least_float32, cast
from precision_lab.numerics.formats import Format
from precision_lab.numerics.policy import cast_floats
from precision_lab.numerics.presets import fp32_like, get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.sites import TOP
from precision_lab.transforms import modules
from precision_lab.transforms.autocast import as_stored, call_in, call_stored, walker_for
from precision_lab.transforms.probes import Probe, Trace
from precision_lab.transforms.taps import Send, Sent, tap_cotangents, with_outlet
from precision_lab.transforms.walker import Interceptor, Walker

Params = dict[str, Any]  # by dotted path
# From what the loss is multiplied by: the loss and the weights' gradients, and the cotangents that the taps have sent.
Pullback = Callable[[Any], tuple[Any, Sent]]


class Share(NamedTuple):
    """One batch of a step. The step's loss is the sum of each batch's loss times its `fraction`."""

    fraction: float
    args: tuple[Any, ...]


class Gradients(NamedTuple):
    loss: Any
    weights: Params
    activations: dict[tuple[str, int], Any]  # by scope and occurrence, in the order of the backward pass


GradientsAt = Callable[[int, float], Gradients]  # by the number of a share, and the loss scale


class Overflow(NamedTuple):
    scope: str
    phase: str  # weights, forward or backward


def gradient_format(regime: Regime) -> Format:
    """The format with the least range among those that the regime computes in, or casts gradients to unscaled."""
    encodings = filter(None, (recipe.gradients for recipe in regime.recipes))
    unscaled = [encoding.cast_to for encoding in encodings if encoding.cast_to]
    return min([*regime.formats, *unscaled], key=lambda fmt: (fmt.exponent_bits, fmt.bits))


def arithmetic_of(regime: Regime) -> Regime:
    """Equal for regimes that one program can take through a forward and a backward pass."""
    fp32 = get_regime("fp32")
    unread = ("name", "loss_scale", "optimizer_state", "update_rounding")
    return regime.model_copy(update={key: getattr(fp32, key) for key in unread})


def pull_back(regime: Regime, fn: Callable[..., Any], cotangent: Any, params: Any, *inputs: Any) -> tuple[Any, ...]:
    """`fn(params, *inputs)`, and then the gradient of each argument. Those of `params` are in their format."""
    result, pullback = jax.vjp(fn, cast_floats(as_stored(params, regime), regime.param_format.dtype), *inputs)
    return result, *pullback(jax.tree.map(lambda x, like: cast(x, like.dtype), cotangent, result))


class Backward:
    """`loss(params, *args)`, compiled with taps on the products that have `role`, once for each regime.

    `scope_of` gives the scope of a parameter's path, and `walker_of` the walker that runs the loss in a regime.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        role: str,
        jit: Callable[..., Any],
        scope_of: Callable[[str], str] = modules.scope_of,
        walker_of: Callable[[Regime], Walker] = walker_for,
    ) -> None:
        self._loss, self._role, self._jit, self.scope_of = loss, role, jit, scope_of
        self._walker_of = walker_of
        self._compiled: dict[Hashable, Callable[..., tuple[Any, Sent]]] = {}

    def __call__(self, regime: Regime, params: Params, share: Share, scale: float = 1.0) -> Gradients:
        """The gradients of this share of the loss, multiplied by `scale`."""
        return self.by_scale(regime, params, share)(scale)

    def by_scale(self, regime: Regime, params: Params, share: Share) -> Callable[[float], Gradients]:
        """The same as a function of the scale, so that work which no scale changes can be done once."""
        pullback = self._forward(arithmetic_of(regime), params, *share.args)

        def gradients(scale: float) -> Gradients:
            with jax.enable_x64(regime.needs_x64):
                (loss, weights), cotangents = pullback(np.float32(share.fraction * scale))
            # A scope recurs in a loop, or where it has several products.
            counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
            activations = {(site.scope or TOP, next(counters[site.scope])): x for site, x in cotangents}
            return Gradients(loss, {path: weights[path] for path in params}, activations)

        return gradients

    def as_in_fp32(self, params: Params, share: Share) -> Share:
        """`share`, with the choices that FP32 makes on it, where a regime can be held to those."""
        return share

    def first_overflow(self, regime: Regime, params: Params, shares: Sequence[Share], scale: float) -> Overflow | None:
        """Where a step first stops being finite, if it does."""
        if path := _first_nonfinite(params):
            return Overflow(self.scope_of(path), "weights")
        for share in shares:
            gradients = self(regime, params, share, scale)
            place, path = _first_nonfinite(gradients.activations), _first_nonfinite(gradients.weights)
            if not np.isfinite(gradients.loss):
                return self._forward_overflow(regime, params, share) or Overflow(TOP, "forward")
            if place or path:
                culprit = gradients.activations[place] if place else gradients.weights[path]
                # The loss can absorb an infinity that the backward pass then multiplies by zero.
                if np.isnan(_fetched(culprit)).any() and (absorbed := self._forward_overflow(regime, params, share)):
                    return absorbed
                return Overflow(place[0] if place else self.scope_of(path), "backward")
        return None

    def _forward(self, regime: Regime, params: Params, *args: Any) -> Pullback:
        def pull(tap: Interceptor, multiplier: jax.Array, params: Params, *args: Any) -> Any:
            def loss(params: Params) -> jax.Array:
                walker = self._walker_of(regime).through(tap)
                return at_least_float32(call_stored(walker, regime, self._loss, (params, *args), {}))

            return pull_back(regime, loss, multiplier, params)

        return lambda multiplier: self._tapped("loss", regime, pull)(multiplier, params, *args)

    def _tapped(self, key: Hashable, regime: Regime, pull: Callable[..., Any]) -> Callable[..., tuple[Any, Sent]]:
        """`pull(tap, *args)`, compiled once for each key and regime."""

        def tapped(send: Send, *args: Any) -> Any:
            return pull(tap_cotangents(regime, self._role, send), *args)

        if (key, regime) not in self._compiled:
            self._compiled[key, regime] = with_outlet(tapped, self._jit)
        return self._compiled[key, regime]

    def _forward_overflow(self, regime: Regime, params: Params, share: Share) -> Overflow | None:
        def trace(regime: Regime) -> Trace:
            def probed(*args: Any) -> jax.Array:
                call_in(regime, self._loss, *args, tap=probe)
                return probe.stacked()

            probe = Probe(regime)
            with jax.enable_x64(regime.needs_x64):
                return probe.trace(self._jit(probed)(params, *share.args))

        scope = scope_of_overflow(trace(fp32_like(regime)), trace(regime))
        return None if scope is None else Overflow(scope or TOP, "forward")


class StepGradients:
    """The gradients of one step, which may span several batches, set against FP32's."""

    def __init__(self, backward: Backward, params: Params, shares: Sequence[Share]) -> None:
        self._backward, self._params, self._shares = backward, params, shares
        self._by_scale = functools.lru_cache(1)(
            lambda regime, i: backward.by_scale(regime, params, backward.as_in_fp32(params, shares[i]))
        )
        self._held: tuple[int, Gradients] | None = None

    def spectra(self, empty: Spectrum) -> tuple[float, Spectra]:
        """The FP32 loss, and the spectrum of each kind and scope of its gradients."""
        spectra: dict[tuple[str, str], Spectrum] = collections.defaultdict(lambda: empty)

        def count(kind: str, scopes: Sequence[str], arrays: Sequence[Any]) -> None:
            for scope, spectrum in zip(scopes, spectra_of(arrays, empty), strict=True):
                spectra[kind, scope] += spectrum

        loss, weights = 0.0, Params()
        for i, share in enumerate(self._shares):
            exact = self._exact(i)
            count("activation", [scope for scope, _ in exact.activations][::-1], [*exact.activations.values()][::-1])
            loss += share.fraction * float(exact.loss)
            _accumulate(weights, exact.weights)
            del exact
        count("weight", list(map(self._backward.scope_of, weights)), list(weights.values()))
        return loss, dict(sorted(spectra.items(), key=lambda item: item[0][0] != "weight"))

    def is_finite(self) -> bool:
        """In FP32."""
        return all(is_finite(self._exact(i)) for i in range(len(self._shares)))

    def gradients_in(self, regime: Regime) -> GradientsAt:
        is_fp32 = arithmetic_of(regime) == get_regime("fp32")
        return lambda i, scale: self._exact(i) if is_fp32 and scale == 1 else self._by_scale(regime, i)(scale)

    def realised(self, regime: Regime, scale: float) -> pd.DataFrame:
        """Counts by `kind` and `scope`, for `fractions`, from the regime's real backward pass."""
        with jax.enable_x64(regime.needs_x64):
            return self.counts(self.gradients_in(regime), gradient_format(regime), scale)

    def counts(self, gradients_at: GradientsAt, fmt: Format, scale: float) -> pd.DataFrame:
        """The same from any backward pass whose gradients are in `fmt`."""

        def rows(kind: str, scopes: Sequence[str], pairs: Sequence[tuple[Any, Any]]) -> list[dict[str, Any]]:
            counts = realised_counts(pairs, fmt, scale)
            return [{"kind": kind, "scope": scope, **row} for scope, row in zip(scopes, counts, strict=True)]

        exact_weights, weights, activations, has_finite_loss = Params(), Params(), [], True
        for i in range(len(self._shares)):
            exact, scaled = self._exact(i), gradients_at(i, scale)
            # A regime may take another branch.
            places = [place for place in reversed(exact.activations) if place in scaled.activations]
            pairs = [(exact.activations[place], scaled.activations[place]) for place in places]
            activations += rows("activation", [scope for scope, _ in places], pairs)
            has_finite_loss &= math.isfinite(scaled.loss)
            _accumulate(exact_weights, exact.weights)
            _accumulate(weights, scaled.weights)
            del exact, scaled, pairs  # before the next batch's are made
        pairs = [(exact_weights[path], gradient) for path, gradient in weights.items()]
        table = pd.DataFrame(rows("weight", list(map(self._backward.scope_of, weights)), pairs) + activations)
        return table.assign(has_finite_loss=has_finite_loss)

    def _exact(self, i: int) -> Gradients:
        """A step of one batch needs one FP32 pass for all regimes. A longer one repeats it, to bound memory."""
        if not self._held or self._held[0] != i:
            self._held = None
            self._held = i, self._backward(get_regime("fp32"), self._params, self._shares[i])
        return self._held[1]


def is_finite(gradients: Gradients) -> bool:
    return not _first_nonfinite({"loss": gradients.loss, **gradients.weights, **gradients.activations})


def _accumulate(total: Params, more: Params) -> None:
    for path, gradient in more.items():
        total[path] = _sum(total[path], gradient) if path in total else gradient


@jax.jit
def _sum(first: jax.Array, second: jax.Array) -> jax.Array:
    """Batches add up in at least FP32, as they do in the train step."""
    return at_least_float32(first) + at_least_float32(second)


def _first_nonfinite(arrays: Mapping[Any, Any]) -> Any:
    return next((key for key, array in arrays.items() if not np.isfinite(_fetched(array)).all()), None)


def _fetched(x: Any) -> np.ndarray:
    return np.asarray(x if getattr(x, "is_fully_addressable", True) else whole(x))
