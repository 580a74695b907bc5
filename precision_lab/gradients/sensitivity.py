"""The KL that a change to each weight would cause by itself, estimated for all weights from one backward pass.

Where a weight meets the data, let g be the gradient that `fisher` starts at the logits, and Δy the change in that
operation's result on FP32's own inputs. The change costs about ½(g·Δy)², with the product taken at each position.
The estimate knows nothing of overflow or of rerouted experts, so what is chosen by it has to be measured.

Memory holds one stage's weights, and the hidden states that enter each stage.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from precision_lab.analysis.budgets import BROKEN_KL
from precision_lab.data.sizes import BATCH_TOKENS
from precision_lab.data.windows import LONG_WINDOW, Batch, Window
from precision_lab.gradients.backward import pull_back
from precision_lab.gradients.fisher import Moments, Pulled, Slice
from precision_lab.gradients.staged import States
from precision_lab.models.staged import HEAD, Stage, StagedModel, Stream, Weight, Weights, opening_stream, read_weights
from precision_lab.numerics.presets import get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.progress import announce
from precision_lab.streaming.plan import Plan, even_slices
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.stages import looked_up, run_stages, threads_for
from precision_lab.streaming.threads import Progress, ignore, map_in_threads
from precision_lab.transforms.autocast import walker_for
from precision_lab.transforms.casting import evaluate
from precision_lab.transforms.walker import Operation, Value
from precision_lab.transforms.weight_uses import Use, Visit, at_each_use

# The mean KL for each weight of the original. A tied head and its embedding are two, with one path.
# A weight has none if it is read only inside a loop, or only to choose experts.
Scores = dict[Weight, float]

AGREEMENT = 4  # the factor within which scores must sum to a measured KL, if they are to explain it
_FP32 = get_regime("fp32")
_KEPT_VALUES = 2**28  # of hidden states, over all stages. A longer text goes in groups, and reads the weights for each


@dataclass(frozen=True)
class Change:
    """Other weights for the same stages, or a regime for the operations that read them, or both."""

    model: StagedModel
    regime: Regime = field(default_factory=lambda: _FP32)


class _Reading(NamedTuple):
    """Of FP32's pass, at one use of a weight."""

    result: Any
    gradient: Any


def score_weights(
    model: StagedModel,
    windows: Sequence[Window],
    changes: Sequence[Change],
    programs: Programs,
    progress: Progress = ignore,
) -> list[Scores]:
    """For each of `changes`. The draw is seeded, and all of them share it."""
    announce("scoring tensors")
    pieces = [piece for window in windows for piece in _short_pieces(window)]
    positions = sum(len(piece.scored) for piece in pieces)
    fitting = _KEPT_VALUES // (len(model.stages) * model.head.width)
    plan = Plan(group_tokens=min(max(fitting, BATCH_TOKENS), Plan.group_tokens))
    groups, random = plan.groups(pieces), np.random.default_rng(0)
    scores: list[Scores] = [collections.defaultdict(float) for _ in changes]
    for batches in groups:
        for step in _Pass(model, changes, programs, plan, batches).costs(random):
            for of_change, costs in zip(scores, step, strict=True):
                for weight, cost in costs:
                    of_change[weight] += cost / positions
            progress(1 / (len(groups) * (len(model.stages) + 1)))
    return list(map(dict, scores))


def errors_cancel(total: float, measured: float) -> bool:
    """Whether scores sum to far more than the KL. A large KL stops growing with its cause, so that shows nothing."""
    return measured * AGREEMENT < total < math.inf and measured < BROKEN_KL


def _short_pieces(window: Window) -> Iterator[Window]:
    """A backward pass holds all of attention's scores at once, so a long window is read as several."""
    if len(window.tokens) <= LONG_WINDOW:
        yield window
        return
    for stop in range(len(window.tokens), 0, -LONG_WINDOW):
        start = max(stop - LONG_WINDOW, 0)
        if len(scored := window.scored[(start <= window.scored) & (window.scored < stop)]):
            yield replace(window, tokens=window.tokens[start:stop], picked=scored - start)


_Costs = list[tuple[Weight, float]]  # KL, summed over positions


@dataclass(frozen=True)
class _Pass:
    """Forward and back, over one group of batches."""

    model: StagedModel
    changes: Sequence[Change]
    programs: Programs
    plan: Plan
    batches: Sequence[Batch]

    def costs(self, random: np.random.Generator) -> Iterator[list[_Costs]]:
        """Each change's, in the head and then in each stage from the last to the first."""
        streams = [list(map(opening_stream, self.batches))]
        streams += [list(left[_FP32]) for _, left in run_stages(self.model, self.programs, [_FP32], self.batches)]
        cotangents, costs = self._through_head(streams.pop(), random)
        yield costs
        for number, stage in reversed(list(enumerate(self.model.stages))):
            cotangents, costs = self._through_stage(number, list(map(stage.entering, streams.pop())), cotangents)
            yield costs

    def _through_head(self, streams: list[Stream], random: np.random.Generator) -> tuple[list[States], list[_Costs]]:
        head, programs = self.model.head, self.programs

        def pull(pulled: Pulled, hidden: Any, rows: Any, signs: Any) -> tuple[Pulled, Slice]:
            return pulled.including(lambda x: self._logits(_FP32, x, rows), hidden.reshape(-1, head.width), signs)

        def contrast(regime: Regime, moments: Moments, reference: Slice, hidden: Any, rows: Any) -> Moments:
            return moments.including(reference, self._logits(regime, hidden.reshape(-1, head.width), rows))

        def read(model: StagedModel, tokens: slice) -> Any:
            return programs.backend.partitioner.put_weights(model.read(model.head.weight, tokens))

        def compared(tokens: slice, references: list[Slice], change: Change, so_far: list[Moments]) -> list[Moments]:
            key, rows = ("head's cost", programs.key(HEAD, change.regime)), read(change.model, tokens)
            run = programs.compile(key, functools.partial(contrast, change.regime), change.regime)
            each_batch = zip(so_far, references, streams, strict=True)
            return jax.block_until_ready([run(seen, exact, stream.hidden, rows) for seen, exact, stream in each_batch])

        pulled = [Pulled.empty(batch.tokens.size, head.width) for batch in self.batches]
        moments = [[Moments.empty(batch.tokens.size) for batch in self.batches] for _ in self.changes]
        for tokens in even_slices(head.weight.shape[0], self.plan.head_tokens):
            rows, references = read(self.model, tokens), []
            for i, (batch, stream) in enumerate(zip(self.batches, streams, strict=True)):
                signs = 2 * random.integers(2, size=(batch.tokens.size, len(rows)), dtype=np.int8) - 1
                pulled[i], reference = programs.compile("head's pull", pull, _FP32)(
                    pulled[i], stream.hidden, rows, signs
                )
                references.append(reference)
            compare = functools.partial(compared, tokens, references)
            moments = self._in_threads(self.plan.threads, compare, self.changes, moments)

        def total(by_batch: list[Moments]) -> float:
            pairs = zip(jax.device_get(by_batch), self.batches, strict=True)
            return float(sum(each.kl()[batch.is_scored.ravel()].sum() for each, batch in pairs))

        cotangents = list(map(_closing_cotangents, jax.device_get(pulled), streams, self.batches))
        return cotangents, [[(head.weight, total(by_batch))] for by_batch in moments]

    def _through_stage(
        self, number: int, streams: list[Stream], cotangents: list[States]
    ) -> tuple[list[States], list[_Costs]]:
        stage, programs = self.model.stages[number], self.programs
        back = programs.compile(("readings", stage.apply), functools.partial(self._readings, stage), _FP32)
        entering = self._with_weights(self.model, stage, streams)
        pulled = jax.block_until_ready([back(*given, g) for given, g in zip(entering, cotangents, strict=True)])
        cotangents, readings = zip(*pulled, strict=True)  # type: ignore[assignment]
        del entering  # before another model's weights are read

        def costs(change: Change) -> _Costs:
            changed = change.model.stages[number]
            key = "costs", changed.apply, programs.key(stage.scope, change.regime)
            run = programs.compile(key, functools.partial(self._costs, changed, change.regime), change.regime)
            each_batch = zip(self._with_weights(change.model, changed, streams), readings, strict=True)
            found = jax.device_get([run(*given, exact) for given, exact in each_batch])
            return [(stage.weights[use.key], float(cost)) for by_use in found for use, cost in by_use.items()]

        earlier = [each.swapped() if stage.follows_encoder else each for each in cotangents]
        return earlier, self._in_threads(threads_for(stage, self.batches, self.plan), costs, self.changes)

    def _readings(self, stage: Stage, weights: Weights, stream: Stream, cotangents: States) -> tuple[States, Any]:
        """The cotangents of what enters a stage, and a `_Reading` for each use of a weight."""
        readings: dict[Use, _Reading] = {}

        @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
        def tap(use: Use, result: jax.Array) -> jax.Array:
            return result

        def backward(use: Use, result: jax.Array, gradient: jax.Array) -> tuple[jax.Array]:
            readings[use] = _Reading(result, gradient)
            return (gradient,)

        tap.defvjp(lambda use, result: (result, result), backward)

        def run(weights: Weights, states: States) -> States:
            left = self._walk(stage, weights, states.put_in(stream), lambda use, op, operands, y: tap(use, y))
            return States.of(left)

        *_, entering = pull_back(_FP32, run, cotangents, weights, States.of(stream))
        return entering, readings

    def _costs(
        self, stage: Stage, regime: Regime, weights: Weights, stream: Stream, readings: dict[Use, _Reading]
    ) -> dict[Use, jax.Array]:
        """The stage goes on from FP32's result at each use, so that no weight pays for the error of another."""
        costs = {}

        def visit(use: Use, op: Operation, operands: Sequence[Value], result: Any) -> Any:
            if use not in readings:  # no logit depends on it
                return result
            exact, gradient = readings[use]
            changed = result if regime == _FP32 else evaluate(regime, op, operands)[0]
            costs[use] = jnp.square((gradient * jnp.atleast_1d(changed - exact)).sum(-1)).sum() / 2
            return exact

        self._walk(stage, weights, stream, visit)
        return costs

    def _walk(self, stage: Stage, weights: Weights, stream: Stream, visit: Visit) -> Stream:
        walker = walker_for(_FP32, stage.scope, at_each_use(weights, visit))
        return walker.call(stage.apply, weights, self.programs.backend.partitioner.split_rows(stream))

    def _logits(self, regime: Regime, hidden: Any, rows: Any) -> Any:
        return self.programs.run_head(regime, hidden, rows).astype(jnp.float32)

    def _with_weights(self, model: StagedModel, stage: Stage, streams: list[Stream]) -> list[tuple[Weights, Stream]]:
        if stage.kind != "embedding":
            weights = self.programs.backend.partitioner.put_weights(read_weights(model, stage))
            return [(weights, stream) for stream in streams]
        tables = [looked_up(stage, model.read, stage.side_of(batch).tokens) for batch in self.batches]
        return [(table.weights, table.renumbered(stream)) for table, stream in zip(tables, streams, strict=True)]

    def _in_threads(self, threads: int, work: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        rows = zip(*columns, strict=True)
        return list(map_in_threads(self.programs.backend, threads, lambda row: work(*row), rows))


def _closing_cotangents(pulled: Pulled, stream: Stream, batch: Batch) -> States:
    """The head reads nothing but the hidden states, and those only where they are scored."""
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), States.of(stream))
    return zeros._replace(hidden=np.where(batch.is_scored[..., None], pulled.gradient().reshape(zeros.hidden.shape), 0))
