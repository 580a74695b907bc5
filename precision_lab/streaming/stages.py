"""Running a model a stage at a time, so that memory holds one block and not one model."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from precision_lab.data.windows import Batch
from precision_lab.devices.compiler import Backend
from precision_lab.models.staged import Stage, StagedModel, Stream, Weight, Weights, opening_stream, read_weights
from precision_lab.numerics.regime import Regime
from precision_lab.streaming.plan import Plan, working_values
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.threads import map_in_threads

# For each regime, its own stream for each batch.
Streams = dict[Regime, list[Stream]]

# Each thread holds a program's scratch space, so only stages of at most so many values get several.
_SMALL_STAGE = 2**25


class Replay(NamedTuple):
    """Some `regimes` that go last through each stage, with the experts that it has just chosen for the `leaders`."""

    regimes: Collection[Regime]
    leaders: Callable[[], Sequence[Stream]]  # one for each batch


def run_stages(
    model: StagedModel,
    programs: Programs,
    regimes: Sequence[Regime],
    batches: Sequence[Batch],
    plan: Plan = Plan(),
    replay: Replay | None = None,
) -> Generator[tuple[Stage, Streams], None, None]:
    """Pushes every regime's own hidden states through each stage, and yields them as they leave it.

    The one dictionary is updated in place, so that only one stage's states are alive at a time.
    With a `replay`, the streams that leave a stage with experts hold its routing.
    """
    streams: Streams = {regime: list(map(opening_stream, batches)) for regime in regimes}
    with _reader(model, programs.backend, plan.reads_ahead) as read:
        for stage in model.stages:
            if stage.kind == "embedding":
                for i, batch in enumerate(batches):
                    embed = embedder(stage, model.read, stage.side_of(batch).tokens)
                    for regime in regimes:
                        streams[regime][i] = embed(programs.stage(stage, regime), stage.entering(streams[regime][i]))
            else:
                _advance(programs, stage, read(stage), streams, threads_for(stage, batches, plan), replay)
            yield stage, streams


def threads_for(stage: Stage, batches: Sequence[Batch], plan: Plan) -> int:
    is_small = all(working_values(stage, *stage.side_of(batch).tokens.shape) <= _SMALL_STAGE for batch in batches)
    return plan.threads if is_small else 1


@contextlib.contextmanager
def _reader(model: StagedModel, backend: Backend, reads_ahead: bool) -> Iterator[Callable[[Stage], Weights]]:
    """A function that puts a stage's weights on the device, and may start on those of the next."""
    stages = [stage for stage in model.stages if stage.kind != "embedding"]
    following = {stage.scope: after for stage, after in itertools.pairwise(stages)} if reads_ahead else {}
    pending: dict[str, Future[Weights]] = {}

    def put(stage: Stage) -> Weights:
        with backend.activate():
            return backend.partitioner.put_weights(read_weights(model, stage))

    def read(stage: Stage) -> Weights:
        weights = pending.pop(stage.scope).result() if stage.scope in pending else put(stage)
        if after := following.get(stage.scope):
            pending[after.scope] = pool.submit(put, after)
        return weights

    with ThreadPoolExecutor(1) as pool:
        yield read


def _advance(
    programs: Programs, stage: Stage, weights: Weights, streams: Streams, threads: int, replay: Replay | None
) -> None:
    followers = replay.regimes if replay else ()

    def advance(regime: Regime) -> None:
        run, entering = programs.stage(stage, regime), map(stage.entering, streams[regime])
        if replay:
            entering = map(stage.routed, entering, replay.leaders() if regime in followers else itertools.repeat(None))
        streams[regime] = jax.block_until_ready([run(weights, each) for each in entering])

    for regimes in filter(None, ([regime for regime in streams if regime not in followers], followers)):
        list(map_in_threads(programs.backend, threads, advance, regimes))


class LookedUp(NamedTuple):
    """An embedding stage's weights, with tables of just the rows that some tokens read, in order."""

    weights: Weights
    places: np.ndarray | None  # of those tokens in such a table, if the stage has any

    def renumbered(self, stream: Stream) -> Stream:
        return stream if self.places is None else stream._replace(tokens=self.places)


def looked_up(stage: Stage, read: Callable[[Weight, Any], Any], tokens: Any) -> LookedUp:
    wanted = stage.rows_for(tokens).ravel()
    rows = {key: wanted for key, weight in stage.weights.items() if weight.role == "embedding"}
    weights = {key: read(weight, rows.get(key, slice(None))) for key, weight in stage.weights.items()}
    return LookedUp(weights, np.arange(tokens.size, dtype=np.int32).reshape(tokens.shape) if rows else None)


def embedder(stage: Stage, read: Callable[[Weight, Any], Any], tokens: Any) -> Callable[..., Stream]:
    """From a program of an embedding stage and a stream of these `tokens`, the stream that leaves it.

    The program is given just their rows, so that a regime rounds no others.
    """
    table = looked_up(stage, read, tokens)

    def embed(run: Callable[[Weights, Stream], Stream], stream: Stream) -> Stream:
        return run(table.weights, table.renumbered(stream))._replace(tokens=tokens)

    return embed
