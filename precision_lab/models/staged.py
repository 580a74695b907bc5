"""The seam for models: stages in order, each with a scope, its weights and a pure function; and then a head.

What a stage or a weight is, is a field. Nothing outside this package reads that from a name.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import jax
import numpy as np

from precision_lab.data.windows import Batch
from precision_lab.numerics.sites import InLayer, Site
from precision_lab.transforms.markers import scope

Weights = dict[str, Any]  # arrays, by dotted path
KeysAndValues = tuple[Any, Any]  # each [batch, slots, heads, size]
Shape = tuple[int, ...]  # of a batch: its rows and its length
HEAD = "head"  # its scope
FREE = -1  # in place of a given expert: the router chooses


class Routing(NamedTuple):
    """A block that is given one uses its `experts`, and gives back those that it used, with its router's logits."""

    experts: Any  # [batch, time, active], in rising order
    logits: Any = None  # [batch, time, experts]


class Stream(NamedTuple):
    """What passes from one stage of a model to the next."""

    tokens: Any  # [batch, time]
    positions: Any  # [batch, time]; a token sees the slots up to its position
    hidden: Any = None  # [batch, time, width]
    carried: tuple[Any, ...] = ()  # whatever else a stage hands on, such as keys that later blocks share
    other: Any = None  # a Stream: in an encoder the decoder's input, and in its decoder the encoder's output
    cache: dict[str, KeysAndValues] | None = None  # one block's, when decoding: its `own`, and the `source`'s
    routing: Routing | None = None  # one block's, when routing is measured


@dataclass(frozen=True)
class Weight:
    """An `embedding` has a row for each token. A `linear` weight is [outputs, inputs], and so is a `cross` one,
    whose layer reads the encoder's output. That of `experts` has a matrix for each expert, along its first axis."""

    path: str  # in the whole model, so stages that share a weight give the same
    shape: tuple[int, ...]
    role: Literal["embedding", "linear", "cross", "experts", "other"] = "other"
    scope: str = ""  # of the layer that owns it, under which figures about it are given; by default its path


@dataclass(frozen=True)
class Branch:
    """Attention or an MLP, which reads the residual stream and adds to it.

    Its parts are given by their scopes, in the order in which they run. Those that it lacks are empty.
    """

    kind: Literal["attention", "mlp"]
    norm: str = ""
    router: str = ""
    inputs: tuple[str, ...] = ()  # linear layers side by side: queries, keys and values; or any gate, and then up
    activation: str = ""
    output: str = ""
    post_norm: str = ""
    residual: str = ""  # the addition


@dataclass(frozen=True)
class Stage:
    """Stages whose `apply` is equal share their compiled programs."""

    scope: str
    kind: Literal["embedding", "block", "norm"]
    apply: Callable[[Weights, Stream], Stream]  # plain FP32
    weights: Mapping[str, Weight]  # by the keys under which `apply` takes them
    apply_in_less_memory: Callable[[Weights, Stream], Stream] | None = None  # may loop, and so hide from probes
    # The shapes of its stream, if not the usual ones: for a batch's rows and length, or for None any at hand.
    takes: Callable[[tuple[int, int] | None], Stream] | None = None
    layer: tuple[str, int] | None = None  # a numbered block's scope, as what like blocks share and its own number
    branches: tuple[Branch, ...] = ()  # a block's, as far as they are known
    heads: int = 0  # of attention
    active_experts: int = 0  # for each token. A stage that has any honours a stream's `routing`
    cache_shape: tuple[int, int] | None = None  # the heads and size of a token's keys, if a KV cache would keep them
    cache_scope: str = ""  # within it, where those keys and their values are marked
    stand_ins: tuple[tuple[int, int], ...] = ()  # each token that an embedding reads as another, with that one
    is_encoder: bool = False
    follows_encoder: bool = False
    cross_scopes: tuple[str, ...] = ()  # those within it that work on the encoder's tokens

    def entering(self, stream: Stream) -> Stream:
        """The stream as `apply` takes it. Where the decoder begins, the two sides change places."""
        if self.follows_encoder:
            return stream.other._replace(other=stream._replace(other=None))
        return stream._replace(tokens=self.rows_for(stream.tokens))

    def rows_for(self, tokens: Any) -> Any:
        """Those of its tables that an embedding looks up."""
        for token, stand_in in self.stand_ins:
            tokens = tokens + (tokens == token).astype(tokens.dtype) * (stand_in - token)
        return tokens

    def routed(self, stream: Stream, like: Stream | None = None) -> Stream:
        """A stream for which `apply` tells its routing, if it has experts.

        It takes those that it chose for the stream that left it as `like`, or else its own.
        """
        if not self.active_experts:
            return stream._replace(routing=None)
        free = np.full((*stream.tokens.shape, self.active_experts), FREE, np.int32)
        return stream._replace(routing=Routing(like.routing.experts if like and like.routing else free))

    def side_of(self, batch: Batch) -> Batch:
        return batch.source if batch.source and self.is_encoder else batch

    def pick(self, weights: Weights) -> Weights:
        """Its own, from those of the whole model."""
        return {key: weights[weight.path] for key, weight in self.weights.items()}


@dataclass(frozen=True)
class Head:
    weight: Weight  # [vocabulary, width]
    apply: Callable[[jax.Array, jax.Array], jax.Array]  # from hidden states and some rows, those tokens' logits
    has_bias: bool = False  # as one more column of `weight`

    @property
    def width(self) -> int:
        """Of the hidden states that it reads."""
        return self.weight.shape[1] - self.has_bias

    def __call__(self, hidden: jax.Array, rows: jax.Array) -> jax.Array:
        with scope(HEAD, role="head"):
            return self.apply(hidden, rows)


class Architecture(Protocol):
    """A model without its weights' values."""

    @property
    def stages(self) -> Sequence[Stage]: ...

    @property
    def head(self) -> Head: ...


class StagedModel(Architecture, Protocol):
    def read(self, weight: Weight, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        """Those rows of a weight, in the dtype that it is stored in."""

    def module_name(self, scope: str) -> str | None:
        """What the model's makers call a scope, where they have a name for it."""


def weights_of(model: Architecture) -> dict[str, Weight]:
    weights = [weight for stage in model.stages for weight in stage.weights.values()]
    return {weight.path: weight for weight in [*weights, model.head.weight]}


def counterparts(original: Architecture, other: Architecture) -> Iterator[tuple[Weight, Weight]]:
    """The weights that play the same part in two models of one shape. Only one of the two may tie its head."""
    for stage, its_stage in zip(original.stages, other.stages, strict=True):
        yield from ((weight, its_stage.weights[key]) for key, weight in stage.weights.items())
    yield original.head.weight, other.head.weight


def has_experts(model: Architecture) -> bool:
    return any(stage.active_experts for stage in model.stages)


def stage_of(model: Architecture, scope: str) -> Stage | None:
    """The layer in which `scope` lies, if it lies in one."""
    return next((stage for stage in model.stages if stage.layer and stage.scope in Site(scope).lineage), None)


def layer_of(model: Architecture, scope: str) -> InLayer:
    stage = stage_of(model, scope)
    return InLayer(*stage.layer, scope.removeprefix(stage.scope)) if stage and stage.layer else InLayer(scope)


def count_parameters(weights: Iterable[Weight]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def shapes_of(weights: Mapping[str, Weight]) -> Weights:
    return {key: jax.ShapeDtypeStruct(weight.shape, np.float32) for key, weight in weights.items()}


def read_weights(model: StagedModel, stage: Stage | None = None) -> Weights:
    """Those of one stage, or else of the whole model."""
    return {key: model.read(weight) for key, weight in (stage.weights if stage else weights_of(model)).items()}


def opening_stream(batch: Batch) -> Stream:
    """What the first stage takes. Where that is an encoder's, the decoder's tokens wait in `other`."""
    stream = Stream(batch.tokens, batch.positions)
    return Stream(batch.source.tokens, batch.source.positions, other=stream) if batch.source else stream


def forward(model: Architecture, weights: Weights, stream: Stream) -> jax.Array:
    """The logits of the whole model at once."""
    for stage in model.stages:
        with scope(stage.scope):
            stream = stage.apply(stage.pick(weights), stage.entering(stream))
    return model.head(stream.hidden, weights[model.head.weight.path])
