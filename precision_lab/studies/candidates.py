"""Candidates: other checkpoints of a study's model, opened and matched to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from precision_lab.data.windows import load_tokenizer
from precision_lab.errors import InputError
from precision_lab.evaluation.weight_errors import HeldAgainst, twins
from precision_lab.models.gguf.padding import padded_like
from precision_lab.models.gguf.vocabulary import ordinary_tokens
from precision_lab.models.pretrained import Blueprint, Pretrained, open_config, open_weights
from precision_lab.models.shipped import as_shipped
from precision_lab.models.staged import Architecture, count_parameters, weights_of
from precision_lab.numerics.regime import Regime
from precision_lab.studies.inputs import Inputs
from precision_lab.studies.keys import CandidateKeys


@dataclass(frozen=True)
class Opened:
    """A `Candidate`, with the checkpoint that it came from."""

    name: str
    model: HeldAgainst
    regime: Regime
    pretrained: Pretrained

    @property
    def bits_per_weight(self) -> float:
        """Over all of the model's weights, as the files hold them, with their scales and zero points."""
        weights = weights_of(self.pretrained)
        stored = sum(self.pretrained.tensors[path].stored_bytes for path in weights)
        return 8 * stored / count_parameters(weights.values())

    def identity(self) -> dict[str, Any]:
        return self.pretrained.identity() | {"regime": self.regime.name, "bits_per_weight": self.bits_per_weight}

    def tensors(self, original: Pretrained) -> pd.DataFrame:
        """A row for each weight, with `relative_error` as ‖W − W₀‖ / ‖W₀‖."""
        weights = {own.path: own for _, own in twins(original, self.pretrained)}
        return pd.DataFrame(
            {
                "regime": self.name,
                "scope": weight.scope or path,
                "tensor": tensor.name,
                "stored_dtype": tensor.dtype,
                "elements": math.prod(weight.shape),
                "bits_per_weight": 8 * tensor.stored_bytes / math.prod(weight.shape),
                "relative_error": self.model.relative_error(weight),
            }
            for path, weight in weights.items()
            for tensor in [self.pretrained.tensors[path]]
        )


def open_candidates(keys: Sequence[CandidateKeys], inputs: Inputs) -> list[Opened]:
    return [open_candidate(own, inputs) for own in keys]


def open_candidate(keys: CandidateKeys, inputs: Inputs) -> Opened:
    """Its shape and its vocabulary are checked before its weights are fetched."""
    original, blueprint = inputs.pretrained, open_config(keys.model)
    if blueprint.source.ggufs:  # whose weights came with its metadata
        read = max(int(window.text.max()) + 1 for window in inputs.windows)
        tokens = max(read, inputs.tokenizer.get_vocab_size(with_added_tokens=False))
        blueprint = padded_like(open_weights(blueprint), original, tokens)
    if difference := _difference(original.model, blueprint.model) or _other_tokens(blueprint, inputs):
        raise InputError(f"{keys.model} is no checkpoint of {original.source.name}: {difference}.")
    pretrained = blueprint if isinstance(blueprint, Pretrained) else open_weights(blueprint)
    return Opened(keys.label, HeldAgainst(as_shipped(pretrained), original), keys.regime, pretrained)


def _difference(original: Architecture, other: Architecture) -> str | None:
    """The first way in which `other` has another shape."""

    def sizes(model: Architecture) -> dict[str, int]:
        vocabulary, width = model.head.weight.shape
        blocks = [stage for stage in model.stages if stage.kind == "block"]
        return {
            "tokens in its vocabulary": vocabulary,
            "hidden units": width,
            "layers": len(blocks),
            "attention heads": max((block.heads for block in blocks), default=0),
            "experts for each token": max((block.active_experts for block in blocks), default=0),
        }

    def shapes(model: Architecture) -> dict[str, list[int]]:
        return {f"{s.scope}.{key}": list(w.shape) for s in model.stages for key, w in s.weights.items()}

    for (what, theirs), own in zip(sizes(original).items(), sizes(other).values(), strict=True):
        if own != theirs:
            return f"it has {own:,} {what}, and the original has {theirs:,}"
    expected, found = shapes(original), shapes(other)
    for name in expected | found:
        if name not in expected or name not in found:
            return f"it lacks {name}" if name in expected else f"it has {name}, which the original lacks"
        if expected[name] != found[name]:
            return f"its {name} has the shape {found[name]}, and the original's has {expected[name]}"
    return None


def _other_tokens(blueprint: Blueprint, inputs: Inputs) -> str | None:
    """A token that has another number there. One that only one of the two defines is never read or scored by it."""
    if blueprint.source.ggufs:
        own = ordinary_tokens(blueprint.source)
    elif file := blueprint.source.find("tokenizer.json"):
        own = {number: token for token, number in load_tokenizer(file, blueprint.source.name).get_vocab().items()}
    else:
        return None
    for token, number in sorted(inputs.tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if own.get(number, token) != token:
            return f"its token {number:,} is {own[number]!r}, and the original's is {token!r}"
    return None
