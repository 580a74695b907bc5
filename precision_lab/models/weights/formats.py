"""Stored formats. Each has one decoder, which turns a file's tensors into tensors that read as plain floats."""

import math
import re
from typing import Any, NamedTuple

from precision_lab.errors import InputError
from precision_lab.models.source import Source
from precision_lab.models.weights import bitsandbytes, gptq, scaled
from precision_lab.models.weights.codes import Quantized
from precision_lab.models.weights.settings import METHODS, check_settings, read_settings
from precision_lab.models.weights.tensors import FLOATS, Tensor

# Each is given the tensors that no earlier one took and the settings, and yields its own weights.
DECODERS = (bitsandbytes.decode, gptq.decode, scaled.decode)

_FOR_WEIGHTS = re.compile(r"(weight_(scale(_inv|_2)?|global_scale|zero_point|g_idx)|pre_quant_scale|\.act\.scales)$")
_FOR_ACTIVATIONS = re.compile(
    r"((^|\.)([qkv]|kv|prob)|(^|[._])(input|output|activation))_(scale(_ub)?|global_scale|zero_point)$|scale_input$"
)


class Stored(NamedTuple):
    """A file's tensors by what they are, each under its name."""

    weights: dict[str, Tensor]  # all that is no scale, decoded as it is read
    weight_scales: dict[str, Tensor]  # with zero points and indices
    activation_scales: dict[str, Tensor]  # the KV cache's too
    settings: dict[str, Any]

    def check_scales_are_used(self, model: str) -> None:
        used = {part.name for t in self.weights.values() if isinstance(t, Quantized) for part in t.companions}
        if unused := self.weight_scales.keys() - used:
            raise InputError(
                f"{model} holds {min(unused)}, which scales no quantised weight. Running it so is not implemented: "
                "save the model compressed, or without its scales."
            )


def decode(tensors: dict[str, Tensor], raw_config: dict[str, Any], source: Source) -> Stored:
    try:
        settings = read_settings(raw_config, source, tensors)
        # Another method's FP8 can still be read, but not its packed values.
        if settings.get("quant_method") in METHODS or any(t.dtype not in FLOATS for t in tensors.values()):
            check_settings(settings)
        decoded, left = _decoded(tensors, settings)
    except InputError as error:
        raise InputError(f"{source.name}: {str(error).removeprefix(source.name + ': ')}") from None
    # Elsewhere a tensor of such a name may be a weight, unless it is one number.
    scales = {name: t for name, t in left.items() if settings or decoded or math.prod(t.shape) == 1}
    of_weights = {name: t for name, t in scales.items() if _FOR_WEIGHTS.search(name)}
    of_activations = {name: t for name, t in scales.items() if _FOR_ACTIVATIONS.search(name)}
    plain = {name: t for name, t in left.items() if name not in of_weights and name not in of_activations}
    companions = {each.name: tensors[each.name] for weight in decoded.values() for each in weight.companions}
    return Stored(plain | decoded, of_weights | companions, of_activations, settings)


def _decoded(tensors: dict[str, Tensor], settings: dict[str, Any]) -> tuple[dict[str, Quantized], dict[str, Tensor]]:
    """The quantised weights, and the tensors that are no part of one."""
    decoded, left = {}, dict(tensors)
    for decoder in DECODERS:
        for weight in list(decoder(left, settings)):
            for name in (weight.stored_name, *(each.name for each in weight.companions)):
                left.pop(name, None)
            decoded[weight.name] = weight
    if twice := decoded.keys() & left.keys():
        raise InputError(f"{min(twice)} is there both plain and quantised. Remove one.")
    return decoded, left
