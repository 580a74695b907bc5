"""A model that takes each of its weights from one of several checkpoints."""

from collections.abc import Mapping

import numpy as np

from precision_lab.models.checkpoint import Checkpoint
from precision_lab.models.shipped import Shipped, cache_schemes, input_schemes, with_requests
from precision_lab.models.staged import StagedModel, Weight, counterparts


def mixed(host: Checkpoint, sources: Mapping[Weight, Checkpoint], *, keeps_cache: bool = False) -> StagedModel:
    """`host`, with its own settings, and with each of its weights read from that weight's source.

    A layer quantises its input where its source does. If it `keeps_cache`, it quantises that as the host's files ask.
    """
    checkpoints = {id(source): source for source in sources.values()}
    schemes = {number: input_schemes(source) for number, source in checkpoints.items()}
    caches = cache_schemes(host) if keeps_cache else {}
    stages, scales = [], dict[str, np.ndarray]()
    for stage in host.stages:
        asked = (schemes[id(sources[weight])].get((stage.scope, key)) for key, weight in stage.weights.items())
        quantizing, stored = with_requests(stage, [*filter(None, asked), *caches.get(stage.scope, [])])
        stages.append(quantizing)
        scales |= stored
    places = {
        weight: (source, its_weight)
        for source in checkpoints.values()
        for weight, its_weight in counterparts(host, source)
        if sources[weight] is source
    }
    return Shipped(_Borrowing(host, places), stages, scales)


def with_weights_of(source: Checkpoint, original: Checkpoint) -> StagedModel:
    """It differs from `original` by its weights and their layers' inputs, and by nothing else."""
    return mixed(original, {weight: source for weight, _ in counterparts(original, source)})


class _Borrowing:
    def __init__(self, host: Checkpoint, places: Mapping[Weight, tuple[Checkpoint, Weight]]) -> None:
        self.stages, self.head, self.module_name = host.stages, host.head, host.module_name
        self._places = places

    def read(self, weight: Weight, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        source, its_weight = self._places[weight]
        return source.read(its_weight, rows)
