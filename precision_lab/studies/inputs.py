"""Opening a checkpoint with its text, in the order in which a mistake costs least."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import pandas as pd
from tokenizers import Tokenizer

from precision_lab.data.chat_windows import ChatReader
from precision_lab.data.prompts import cut_prompts
from precision_lab.data.texts import Text, open_text
from precision_lab.data.windows import Window, cut_windows, describe_windows, load_tokenizer, window_length
from precision_lab.devices.compiler import Backend
from precision_lab.errors import InputError
from precision_lab.evaluation.plan import longest, plan_for
from precision_lab.evaluation.residence import OnDevice
from precision_lab.models.chat_template import find_chat_template
from precision_lab.models.config import DecoderConfig
from precision_lab.models.families import NoFamily
from precision_lab.models.gguf.vocabulary import tokenizer_beside
from precision_lab.models.pretrained import Pretrained, open_config, open_weights
from precision_lab.models.source import Source
from precision_lab.models.staged import StagedModel
from precision_lab.studies.bridged import can_bridge, open_bridged, open_skeleton
from precision_lab.studies.keys import TextSpec

if TYPE_CHECKING:
    from precision_lab.models.pytorch.causal.model import Bridged
    from precision_lab.models.pytorch.causal.skeleton import Skeleton

Model = TypeVar("Model", bound="Pretrained | Bridged", covariant=True)


@dataclass(frozen=True)
class Inputs(Generic[Model]):
    """A checkpoint, and the text that it is to read."""

    pretrained: Model
    tokenizer: Tokenizer
    windows: list[Window]
    identity: dict[str, Any]

    def identity_with(self, **about_text: Any) -> dict[str, Any]:
        """For a study that scores other than every position. `scored_tokens=None` is for one that scores no text."""
        return self.identity | {"text": self.identity["text"] | about_text}


def open_inputs(
    model: str,
    spec: TextSpec,
    seq_len: int | None,
    cut: Callable[..., list[Window]] = cut_windows,
    check: Callable[[list[Window], DecoderConfig], object] = lambda windows, shape: None,
    now: datetime | None = None,
) -> Inputs[Pretrained]:
    """The text is read before the model is looked for, and is cut and `check`ed before the weights are fetched.

    So a mistake costs no download. `now` is the time that a chat template is told.
    """
    text = open_text(*spec, prompts=cut is cut_prompts)
    blueprint = open_config(model)
    tokenizer, windows, described = _cut(text, spec, blueprint.source, blueprint.model.config, seq_len, cut, now)
    check(windows, blueprint.model.config)
    pretrained = open_weights(blueprint)
    return Inputs(pretrained, tokenizer, windows, {"model": pretrained.identity(), "text": described})


def open_any_inputs(
    model: str, spec: TextSpec, seq_len: int | None, backend: Backend
) -> "Inputs[Pretrained | Bridged]":
    """For a study that needs no more than a `StagedModel`. What no family covers goes through PyTorch."""
    try:
        return open_inputs(model, spec, seq_len)
    except NoFamily:
        if not can_bridge(model):
            raise
    skeleton = open_skeleton(model)
    tokenizer, windows, described = _cut(open_text(*spec), spec, skeleton.source, skeleton, seq_len, cut_windows)
    bridged, distances = open_bridged(skeleton, windows, backend)
    return Inputs(bridged, tokenizer, windows, {"model": bridged.identity() | distances, "text": described})


def other_text(inputs: Inputs, spec: TextSpec, seq_len: int | None) -> tuple[list[Window], dict[str, Any]]:
    """Its windows for the same model, and what a manifest records of it."""
    model = inputs.pretrained
    shape = model.model.config if isinstance(model, Pretrained) else model.skeleton
    return _cut(open_text(*spec), spec, model.source, shape, seq_len, cut_windows)[1:]


def open_tokenizer(source: Source, *, for_encoder: bool = False) -> Tokenizer:
    way_out = "Transformers writes one with AutoTokenizer.from_pretrained(…).save_pretrained(…)."
    file = tokenizer_beside(source) if source.ggufs else source.require("tokenizer.json", way_out)
    return load_tokenizer(file, source.name, for_encoder=for_encoder)


def _cut(
    text: Text,
    spec: TextSpec,
    source: Source,
    shape: "DecoderConfig | Skeleton",
    seq_len: int | None,
    cut: Callable[..., list[Window]],
    now: datetime | None = None,
) -> tuple[Tokenizer, list[Window], dict[str, Any]]:
    model = source.name
    length = window_length(seq_len, shape.max_positions)
    tokenizer = open_tokenizer(source, for_encoder=bool(shape.encoder_layers))
    chats = ChatReader(model, lambda: find_chat_template(source, now), tokenizer, length)
    documents = chats.read(text.documents, prompts=cut is cut_prompts, for_encoder=bool(shape.encoder_layers))
    windows = cut(documents, tokenizer, length, spec.max_tokens, shape.start_token)
    counts = text.account() | chats.account()
    if (highest := max(window.text.max() for window in windows)) >= shape.vocabulary:
        raise InputError(
            f"{model}: its tokenizer gives token {highest}, but the model has {shape.vocabulary}. "
            "Use the tokenizer.json that it was trained with."
        )
    return tokenizer, windows, describe_windows(windows, spec.name) | counts


def with_modules(table: pd.DataFrame, pretrained: StagedModel) -> pd.DataFrame:
    """`table`, with the checkpoint's own name beside each `scope`."""
    modules = {scope: pretrained.module_name(scope) for scope in table.scope.unique()}
    table.insert(list(table).index("scope") + 1, "module", table.scope.map(modules))
    return table


def describe_plan(
    model: StagedModel, windows: Sequence[Window], backend: Backend, regimes: int, *, routed: bool = False
) -> dict[str, Any]:
    """For the manifest."""
    plan = plan_for(model, longest(windows), backend, regimes, routed=routed)
    return {"plan": {"device_memory": backend.memory, "resident": isinstance(model, OnDevice), **asdict(plan)}}
