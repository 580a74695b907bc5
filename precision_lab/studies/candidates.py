"""Candidates: other checkpoints of a study's model, opened and matched to it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from precision_lab.data.windows import load_tokenizer
from precision_lab.errors import InputError
from precision_lab.models.checkpoint import Blueprint, Checkpoint
from precision_lab.models.differences import other_shape
from precision_lab.models.loader import open_blueprint_like
from precision_lab.models.shipped import as_shipped, describe_shipped, quantises_activations, quantises_cache
from precision_lab.models.staged import Weight, count_parameters, counterparts, weights_of
from precision_lab.models.stored.adapters import about_adapter, open_adapter
from precision_lab.models.stored.gguf.container import read_contents
from precision_lab.models.stored.gguf.vocabulary import ordinary_tokens
from precision_lab.models.stored.scales import about_fused_scales, with_fused_scales
from precision_lab.models.stored.source import ggufs_beside
from precision_lab.numerics.regime import Regime
from precision_lab.streaming.regime_sources import Candidate
from precision_lab.streaming.weight_errors import HeldAgainst
from precision_lab.studies.inputs import Inputs
from precision_lab.studies.keys import CandidateKeys


@dataclass(frozen=True)
class Opened(Candidate):
    """With the checkpoint that it came from."""

    model: HeldAgainst
    pretrained: Checkpoint
    other_settings: list[str]  # than the original's, in words
    also_quantises: str  # besides its weights, as in `FP8 activations`; or empty
    fused_from: str = ""  # where this is another candidate as a server that fuses projections reads it, its name

    @property
    def stored_bytes(self) -> int:
        """Of all of the model's weights, as the files hold them, with their scales and zero points."""
        return sum(self.pretrained.tensors[path].stored_bytes for path in weights_of(self.pretrained))

    @property
    def header_bytes(self) -> int:
        """What a GGUF file holds before its weights, which is mostly its tokenizer."""
        source = self.pretrained.source
        tensors = read_contents(source).tensors.values() if source.ggufs else ()
        parts = {tensor.path for tensor in tensors}
        return sum(min(tensor.offset for tensor in tensors if tensor.path == part) for part in parts)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.stored_bytes / count_parameters(weights_of(self.pretrained).values())

    def identity(self) -> dict[str, Any]:
        return self.pretrained.identity() | {
            "regime": self.regime.name,
            "bits_per_weight": self.bits_per_weight,
            "also_quantises": self.also_quantises,
            "other_settings": self.other_settings,
        }

    def remarks(self) -> list[str]:
        """Sentences on what, besides its stored weights, sets it apart from the original."""
        if self.fused_from:
            return [f"{self.name} is {self.fused_from} as vLLM reads it, with one global scale for fused projections."]
        sentences = [f"{self.name}: {each}" for each in about_fused_scales(self.pretrained.tensors.values())]
        if adapter := open_adapter(self.pretrained.source):
            sentences.append(about_adapter(self.name, adapter.description))
        if self.other_settings:
            sentences.append(
                f"{self.name} is not set up as the original is, so its error is not that of precision alone: "
                f"{'; '.join(self.other_settings)}. If that is not meant, mend its settings or convert it again."
            )
        if self.also_quantises:
            sentences.append(f"{self.name} ran as its config asks, with {self.also_quantises}.")
        return sentences

    def is_exact(self, original: Checkpoint) -> bool:
        return all(self.model.relative_error(weight) == 0 for _, weight in counterparts(original, self.pretrained))

    def tensors(self, original: Checkpoint, scores: Mapping[Weight, float]) -> pd.DataFrame:
        """A row for each weight, with `relative_error` as ‖W − W₀‖ / ‖W₀‖. `scores` go by the original's weights.

        A weight that differs and has no score, as one that only a loop reads, has NaN for its `kl_estimate`.
        """
        weights, estimates = dict[str, Weight](), defaultdict[str, float](float)
        for expected, weight in dict(counterparts(original, self.pretrained)).items():
            weights[weight.path] = weight
            estimates[weight.path] += scores.get(expected, math.nan if self.model.relative_error(weight) else 0)
        return pd.DataFrame(
            {
                "regime": self.name,
                "scope": weight.scope or path,
                "tensor": tensor.name,
                "stored_dtype": tensor.dtype,
                "elements": math.prod(weight.shape),
                "bits_per_weight": 8 * tensor.stored_bytes / math.prod(weight.shape),
                "relative_error": self.model.relative_error(weight),
                "kl_estimate": estimates[path],
            }
            for path, weight in weights.items()
            for tensor in [self.pretrained.tensors[path]]
        )


def open_candidates(keys: Sequence[CandidateKeys], inputs: Inputs) -> list[Opened]:
    return [open_candidate(each, inputs) for each in keys]


def with_fused_readings(candidates: Sequence[Opened], inputs: Inputs) -> list[Opened]:
    """Each that a server which fuses projections would decode wrongly is followed by that reading of it."""
    readings = []
    for candidate in candidates:
        readings.append(candidate)
        if about_fused_scales(candidate.pretrained.tensors.values()):
            fused = candidate.pretrained.reread(with_fused_scales)
            model, name = HeldAgainst(as_shipped(fused), inputs.pretrained), f"{candidate.name}+fused"
            readings.append(replace(candidate, name=name, model=model, pretrained=fused, fused_from=candidate.name))
    return readings


def open_candidate(keys: CandidateKeys, inputs: Inputs) -> Opened:
    """Its shape and its vocabulary are checked before its weights are fetched."""
    original = inputs.pretrained
    read = max(int(window.text.max()) + 1 for window in inputs.windows)
    tokens = max(read, inputs.tokenizer.get_vocab_size(with_added_tokens=False))
    blueprint = open_blueprint_like(keys.model, original, tokens)
    if ggufs := ggufs_beside(blueprint.source):
        raise InputError(
            f"{keys.model} is ambiguous: it holds two sets of weights, in safetensors and in {', '.join(ggufs)}. "
            "Name a GGUF file, or move those out of the folder to measure the safetensors."
        )
    if difference := other_shape(original, blueprint.architecture(inputs.shape)) or _other_tokens(blueprint, inputs):
        raise InputError(f"{keys.model} is no checkpoint of {original.source.name}: {difference}.")
    pretrained = blueprint.open(inputs.shape, warns=False)
    model = HeldAgainst(as_shipped(pretrained), original)
    settings = pretrained.settings_unlike(original)
    return Opened(keys.label, model, _regime_of(keys, pretrained), pretrained, settings, describe_shipped(pretrained))


def _regime_of(keys: CandidateKeys, pretrained: Checkpoint) -> Regime:
    """Where a checkpoint stores scales for its cache, those are the ones with which a server holds it in FP8."""
    regime = keys.runs_in
    if regime.chip and quantises_activations(pretrained):
        raise InputError(
            f"{keys.model} quantises its activations by its own config, and its narrow values would not reach the "
            f"emulated {regime.chip}. Leave the accumulator out for it, and give it to a regime such as fp8."
        )
    if not (regime.kv_cache and quantises_cache(pretrained)):
        return regime
    if regime.kv_cache != "fp8":
        raise InputError(f"{keys.model} quantises its KV cache by its own config. Leave kv_cache out for it.")
    return regime.model_copy(update={"kv_cache": None})


def _other_tokens(blueprint: Blueprint, inputs: Inputs) -> str | None:
    """A token that has another number there. One that only one of the two defines is never read or scored by it."""
    if blueprint.source.ggufs:
        its_tokens = ordinary_tokens(blueprint.source)
    elif file := blueprint.source.find("tokenizer.json"):
        tokenizer = load_tokenizer(file, blueprint.source.name)
        its_tokens = {number: token for token, number in tokenizer.get_vocab().items()}
    else:
        return None
    for token, number in sorted(inputs.tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if its_tokens.get(number, token) != token:
            return f"its token {number:,} is {its_tokens[number]!r}, and the original's is {token!r}"
    return None
