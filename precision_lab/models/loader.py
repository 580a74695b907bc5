"""The one loader. A built-in family runs a checkpoint where there is one for it, and else the bridge from PyTorch."""

import importlib.util

from precision_lab.errors import InputError
from precision_lab.models.checkpoint import ANY_SHAPE, Blueprint, Checkpoint
from precision_lab.models.flax.families import NoFamily
from precision_lab.models.flax.pretrained import FamilyBlueprint, read_blueprint
from precision_lab.models.staged import Shape
from precision_lab.models.stored.gguf.padding import padded_like
from precision_lab.models.stored.source import Source, locate_model


def open_blueprint(name: str) -> Blueprint:
    """`name` is a folder, a GGUF file or a name on the hub. Only its settings are fetched."""
    source = locate_model(name)
    try:
        return read_blueprint(source)
    except NoFamily:
        if not _has_bridge():
            raise
    return _bridged(source)


def can_open(name: str) -> bool:
    """Whether a built-in family takes its settings, or else the bridge is installed. That is not imported to ask."""
    try:
        read_blueprint(locate_model(name))
    except NoFamily:
        return _has_bridge()
    except InputError:
        return False
    return True


def open_checkpoint(name: str, shape: Shape = ANY_SHAPE) -> Checkpoint:
    return open_blueprint(name).open(shape)


def open_blueprint_like(name: str, original: Checkpoint, tokens: int) -> Blueprint:
    """That of another checkpoint of `original`, in the same back end, so that their stages can be set side by side.

    Only the first `tokens` of the vocabulary are ever read.
    """
    source = locate_model(name, key="candidates")
    if not isinstance(original, FamilyBlueprint):
        return _bridged(source)
    try:
        blueprint = read_blueprint(source)
    except NoFamily:
        kind = original.raw_config["model_type"]
        raise InputError(f"{name} is no checkpoint of {original.source.name}: it is no {kind!r} model.") from None
    if source.ggufs:  # whose weights came with its metadata
        return padded_like(blueprint.open(), original, tokens)
    return blueprint


def _has_bridge() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def _bridged(source: Source) -> Blueprint:
    from precision_lab.models.pytorch.causal.model import read_blueprint

    return read_blueprint(source)
