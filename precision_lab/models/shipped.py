"""A checkpoint as its own files say it runs: with its activations and its KV cache quantised too."""

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from precision_lab.errors import InputError
from precision_lab.models.checkpoint import Checkpoint
from precision_lab.models.staged import Head, Stage, StagedModel, Stream, Weight, Weights
from precision_lab.models.stored.joined import Joined
from precision_lab.models.stored.schemes import Schemes
from precision_lab.models.stored.tensors import DTYPES, Tensor
from precision_lab.numerics.serving import Scheme
from precision_lab.transforms.markers import exactly
from precision_lab.transforms.primitives import Kind
from precision_lab.transforms.tiles import experts_of
from precision_lab.transforms.walker import Operation, Value, Walker

log = logging.getLogger(__name__)

# What else the files may call `{operand}_scale`.
_SCALE_ALIASES = {"input": "activation_scale", "k": "kv_scale", "v": "kv_scale"}
_ARGUMENTS = ("scale", "zero_point")  # of `Scheme.round_trip`


class Point(NamedTuple):
    """Where a stage quantises: a linear layer's `input`, or the cache's `k` or `v`."""

    scope: str  # within the stage
    operand: str
    turn: int = 0  # among the products of that scope. One module may hold all of the experts' layers

    def key(self, argument: str) -> str:
        return f"{self.scope}.{self.turn}.{self.operand}_{argument}"


class Request(NamedTuple):
    point: Point
    scheme: Scheme
    arguments: dict[str, np.ndarray]  # that the files hold for it


@dataclass(frozen=True)
class Shipped:
    """`pretrained`, whose stages take stored scales as further weights.

    Those are read as the bits of their float32 values, which no regime takes for parameters and rounds.
    """

    pretrained: StagedModel
    stages: Sequence[Stage]
    scales: Mapping[str, np.ndarray]  # by path

    @property
    def head(self) -> Head:
        return self.pretrained.head

    def module_name(self, scope: str) -> str | None:
        return self.pretrained.module_name(scope)

    def read(self, weight: Weight, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        if weight.path in self.scales:
            return self.scales[weight.path].view(np.int32)[rows]
        return self.pretrained.read(weight, rows)


def as_shipped(pretrained: Checkpoint) -> StagedModel:
    """`pretrained` itself, if its settings ask for no more than its stored weights."""
    stages, scales, has_narrow_cache = [], dict[str, np.ndarray](), False
    for stage, requests in _requests(pretrained):
        has_narrow_cache |= any(request.point.operand != "input" for request in requests)
        quantizing, stored = with_requests(stage, requests)
        stages.append(quantizing)
        scales |= stored
    unasked = [name for name in pretrained.activation_scales if name.endswith((".k_scale", ".kv_scale"))]
    if unasked and not has_narrow_cache:
        log.warning(
            "warning: %s holds %s, but its config asks for no quantised KV cache, so none is used. To measure one, "
            'put "kv_cache_scheme": "static" in a quantization_config whose quant_method is fp8.',
            pretrained.source.name,
            min(unasked),
        )
    return pretrained if stages == list(pretrained.stages) else Shipped(pretrained, stages, scales)


def input_schemes(pretrained: Checkpoint) -> dict[tuple[str, str], Request]:
    """By a stage's scope and a weight's key there, how the layer with that weight quantises its input, if it does."""
    schemes = Schemes(pretrained.quantization)
    return {
        (stage.scope, key): request
        for stage in pretrained.stages
        for key, request in _inputs(pretrained, stage, schemes).items()
    }


def cache_schemes(pretrained: Checkpoint) -> dict[str, list[Request]]:
    """By a stage's scope, how it quantises its keys and its values, if it does."""
    schemes = Schemes(pretrained.quantization)
    return {stage.scope: list(_cache(pretrained, stage, schemes)) for stage in pretrained.stages}


def with_requests(stage: Stage, requests: Sequence[Request]) -> tuple[Stage, dict[str, np.ndarray]]:
    """A stage that quantises as asked, and the stored scales that it takes as further weights, by their paths."""
    if not requests:
        return stage, {}
    stored = {request.point.key(name): x for request in requests for name, x in request.arguments.items()}
    weights = {key: Weight(f"{stage.scope}.{key}", x.shape) for key, x in stored.items()}
    points, frugal = tuple((request.point, request.scheme) for request in requests), stage.apply_in_less_memory
    quantizing = replace(
        stage,
        apply=_Quantizing(stage.apply, points),
        apply_in_less_memory=frugal and _Quantizing(frugal, points),
        weights={**stage.weights, **weights},
    )
    return quantizing, {weights[key].path: x for key, x in stored.items()}


def quantises_cache(pretrained: Checkpoint) -> bool:
    return any(each.point.operand != "input" for _, requests in _requests(pretrained) for each in requests)


def quantises_activations(pretrained: Checkpoint) -> bool:
    return any(each.point.operand == "input" for _, requests in _requests(pretrained) for each in requests)


def describe_shipped(pretrained: Checkpoint) -> str:
    """What is quantised besides the weights, as in `FP8 activations, FP8 KV cache`. Empty if nothing is."""
    names: dict[str, set[str]] = {"activations": set(), "KV cache": set()}
    for _, requests in _requests(pretrained):
        for point, scheme, _ in requests:
            names["activations" if point.operand == "input" else "KV cache"].add(str(scheme))
    return ", ".join(f"{' and '.join(sorted(found))} {what}" for what, found in names.items() if found)


@dataclass(frozen=True)
class _Quantizing:
    """A stage's function, walked so that it quantises at each point. It is equal for like layers."""

    apply: Callable[[Weights, Stream], Stream]
    schemes: tuple[tuple[Point, Scheme], ...]

    def __call__(self, weights: Weights, stream: Stream) -> Stream:
        waiting, cached = dict(self.schemes), itertools.cycle("kv")
        turns: dict[str, Iterator[int]] = defaultdict(itertools.count)

        def point_of(op: Operation) -> Point:
            if op.kind is Kind.STORE:
                return Point(op.site.scope, next(cached))
            if op.kind is Kind.MATMUL and "linear" in op.site.roles:
                return Point(op.site.scope, "input", next(turns[op.site.scope]))
            return Point(op.site.scope, "")

        def handle(op: Operation, operands: Sequence[Value]) -> list[Any]:
            arrays, point = op.as_traced([value.array for value in operands]), point_of(op)
            if scheme := waiting.pop(point, None):
                with exactly():
                    stored = {name: weights[point.key(name)] for name in _ARGUMENTS if point.key(name) in weights}
                    spread = {name: _spread(bits.view(jnp.float32), *arrays) for name, bits in stored.items()}
                    arrays[0] = scheme.round_trip(arrays[0], **spread)
            return op.bind(arrays)

        stream = Walker(handle).call(self.apply, weights, stream)
        if unmet := next(iter(waiting), None):
            raise InputError(f"Quantising the {unmet.operand} of {unmet.scope} is not implemented for this model.")
        return stream


def _spread(stored: Any, x: Any, weight: Any = None, sizes: Any = None) -> Any:
    """One for the tensor, for each head of a cache, or for each expert. A ragged product has `sizes`."""
    if sizes is not None:
        return stored.take(experts_of(sizes, x.shape[2]), mode="clip")[..., None]
    if weight is not None and weight.ndim == 3:  # every expert is given every token
        return stored[:, None, None]
    return stored[:, None]


def _requests(pretrained: Checkpoint) -> Iterator[tuple[Stage, list[Request]]]:
    """Each stage, with what it is to quantise."""
    try:
        schemes = Schemes(pretrained.quantization)
        if _of_input(pretrained, pretrained.head.weight, schemes):
            raise InputError("quantising the head's input is not implemented.")
        for stage in pretrained.stages:
            yield stage, [*_inputs(pretrained, stage, schemes).values(), *_cache(pretrained, stage, schemes)]
    except InputError as error:
        raise InputError(
            f"{pretrained.source.name}, quantization_config: {error} As model=, its weights alone are used."
        ) from None


def _inputs(pretrained: Checkpoint, stage: Stage, schemes: Schemes) -> dict[str, Request]:
    """By the key of the layer's weight."""
    requests = {}
    turns: dict[str, Iterator[int]] = defaultdict(itertools.count)
    for key, weight in stage.weights.items():
        if weight.role in ("embedding", "other"):
            continue
        scope = key.rpartition(".")[0]
        point = Point(scope, "input", next(turns[scope]))
        if scheme := _of_input(pretrained, weight, schemes):
            groups = _modules_by_expert(_layers(pretrained, weight))
            sizes = {1, weight.shape[0]} if weight.role == "experts" and len(groups) == 1 else {1}
            found = [_shared([_stored(pretrained, scheme, [one], "input", sizes) for one in group]) for group in groups]
            arguments = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
            requests[key] = Request(point, scheme, arguments)
    return requests


def _modules_by_expert(layers: Sequence[Tensor]) -> list[list[str]]:
    """The stored modules that make up one product. They are all one group, unless each expert has its own."""
    groups: dict[str | None, list[str]] = defaultdict(list)
    for module in dict.fromkeys(map(_module, layers)):
        numbered = re.search(r"\.experts\.(\d+)\.", module)
        groups[numbered[1] if numbered else None].append(module)
    return list(groups.values())


def _shared(arguments: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Layers that are fused read one input. As in vLLM, the largest of their scales quantises it."""
    return max(arguments, key=lambda stored: np.max(stored.get("scale", 0)))


def _of_input(pretrained: Checkpoint, weight: Weight, schemes: Schemes) -> Scheme | None:
    layers, usual = _layers(pretrained, weight), pretrained.module_name(weight.scope) or ""
    found = {
        schemes.of_input([_module(layer), usual.replace("*", str(i))], is_quantized=layer.dtype not in DTYPES)
        for i, layer in enumerate(layers)
    }
    by_window = any(scheme and not scheme.is_calibrated and not scheme.encoding.block for scheme in found)
    if len(found) > 1 or (weight.role == "experts" and by_window):
        raise InputError(
            f"the inputs of {usual} differ in their schemes, or have a dynamic scale for the whole tensor. "
            "For experts that is not implemented."
        )
    return found.pop()


def _cache(pretrained: Checkpoint, stage: Stage, schemes: Schemes) -> Iterator[Request]:
    if not stage.cache_shape:
        return
    within = stage.cache_scope.removesuffix("kv")
    linears = [weight for key, weight in stage.weights.items() if key.startswith(within) and weight.role == "linear"]
    layers = [_module(pretrained.tensors[weight.path]) for weight in linears]
    if not layers:
        return
    attention = layers[0].rpartition(".")[0]
    if not (scheme := schemes.of_cache(attention)):
        return
    if stage.cross_scopes:
        raise InputError("a quantised KV cache in a model with an encoder is not implemented.")
    for operand in "kv":
        stored = _stored(pretrained, scheme, [attention, *layers], operand, {1, stage.cache_shape[0]})
        yield Request(Point(stage.cache_scope, operand), scheme, stored)


def _stored(
    pretrained: Checkpoint, scheme: Scheme, modules: Sequence[str], operand: str, sizes: set[int]
) -> dict[str, np.ndarray]:
    """The arguments that `scheme` takes from the file, where any of `modules` may hold them."""
    is_modelopt = pretrained.quantization["quant_method"] == "modelopt"

    def read(argument: str) -> np.ndarray:
        leaves = [f"{operand}_{argument}"]
        if argument == "scale":
            leaves.append(_SCALE_ALIASES[operand])
        names = [module + joint + leaf for leaf in leaves for module in modules for joint in "._"]
        tensor = next(filter(None, map(pretrained.activation_scales.get, names)), None)
        if tensor is None and is_modelopt and operand != "input":  # its plain cast of the cache has no scale
            return np.ones(1, np.float32)
        if tensor is None:
            raise InputError(f"it calls for {names[0]}, which the weights lack.")
        if (size := int(np.prod(tensor.shape))) not in sizes or tensor.dtype not in (*DTYPES, "I8", "I32"):
            raise InputError(f"{tensor.name} is {tensor.dtype} {list(tensor.shape)}, where one number is called for.")
        values = replace(tensor, shape=(size,)).read().astype(np.float32)
        if argument != "zero_point" and not (np.isfinite(values) & (values > 0)).all():
            raise InputError(f"{tensor.name} holds {values.min()}, which is no scale. Calibrate the model again.")
        return values

    if not scheme.is_calibrated:
        return {}
    if scheme.encoding.scale == "e4m3" and not is_modelopt:
        return {"scale": 1 / read("global_scale")}
    return {argument: read(argument) for argument in _ARGUMENTS[: 1 + scheme.has_zero_point]}


def _layers(pretrained: Checkpoint, weight: Weight) -> Sequence[Tensor]:
    """The weight as the files hold it, which may be a tensor for each expert."""
    match tensor := pretrained.tensors[weight.path]:
        case Joined(parts=parts):
            return [part for part in parts if len(part.shape) > 1]  # a head may be joined with its bias
    return [tensor]


def _module(tensor: Tensor) -> str:
    return tensor.name.removesuffix(".weight")
