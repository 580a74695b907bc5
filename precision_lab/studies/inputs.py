"""Opening a checkpoint with its text, in the order in which a mistake costs least."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

import pandas as pd
from tokenizers import Tokenizer

from precision_lab.data.chat_windows import ChatReader
from precision_lab.data.omissions import describe_omissions
from precision_lab.data.prompts import cut_prompts
from precision_lab.data.sizes import MOST_TOKENS_UNASKED, WINDOW_TOKENS
from precision_lab.data.texts import Document, Text, open_text
from precision_lab.data.tokens import count_tokens
from precision_lab.data.windows import (
    Window,
    cut_windows,
    describe_windows,
    load_tokenizer,
    make_batches,
    window_length,
)
from precision_lab.devices.compiler import Backend, get_backend
from precision_lab.errors import InputError
from precision_lab.models.checkpoint import Blueprint, Checkpoint
from precision_lab.models.loader import open_blueprint
from precision_lab.models.staged import Shape, StagedModel
from precision_lab.models.stored.chat_template import find_chat_template
from precision_lab.models.stored.gguf.tokenizer import tokenizer_of
from precision_lab.models.stored.source import Source
from precision_lab.progress import announce
from precision_lab.streaming.agreement import check_agreement
from precision_lab.streaming.plan import longest, plan_for
from precision_lab.streaming.residence import OnDevice
from precision_lab.studies.keys import TextSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextOptions:
    """How a training run reads its text, where that is not as other studies do."""

    now: datetime | None = None  # the time that a chat template is told
    any_length: bool = False  # a text may have over `MOST_TOKENS_UNASKED` tokens
    default_window: int = WINDOW_TOKENS  # for plain texts
    parses_arguments: bool = True  # of tool calls, where they come in a JSON string


_TO_MEASURE = TextOptions()


@dataclass(frozen=True)
class Inputs:
    """A checkpoint, and the text that it is to read."""

    pretrained: Checkpoint
    tokenizer: Tokenizer
    windows: list[Window]
    identity: dict[str, Any]
    shape: Shape  # of the batch that the model was opened for

    def identity_with(self, **about_text: Any) -> dict[str, Any]:
        """For a study that scores other than every position. `scored_tokens=None` is for one that scores no text."""
        return self.identity | {"text": self.identity["text"] | about_text}


def widest_batch(windows: Sequence[Window]) -> Shape:
    return max((batch.tokens.shape for batch in make_batches(windows)), key=lambda shape: shape[1])


def open_inputs(
    model: str,
    spec: TextSpec,
    seq_len: int | None,
    cut: Callable[..., list[Window]] = cut_windows,
    check: Callable[[list[Window], Blueprint], object] = lambda windows, blueprint: None,
    reading: TextOptions = _TO_MEASURE,
    *,
    backend: Backend | None = None,
    first_batch: Callable[[Sequence[Window]], Shape] = widest_batch,
) -> Inputs:
    """The text is read before the model is looked for, and is cut and `check`ed before the weights are fetched.

    So a mistake costs no download. `first_batch` is the shape at which the study will run the longest window.
    """
    announce("reading the text")
    text = open_text(*spec, prompts=cut is cut_prompts)
    blueprint = open_blueprint(model)
    tokenizer, windows, described = _cut(text, spec, blueprint, seq_len, cut, reading)
    check(windows, blueprint)
    return with_weights(blueprint, tokenizer, windows, described, first_batch(windows), backend or get_backend())


def about_decoding(blueprint: Blueprint) -> list[str]:
    """A note for a run that generates text, if it does so without a cache."""
    if blueprint.has_cache:
        return []
    return [
        "This model runs through PyTorch and takes no KV cache, so each new token ran the whole prefix again. Keys and "
        "values are rounded as a cache would hold them, but the gap between decoding and prefill is not measured."
    ]


def with_weights(
    blueprint: Blueprint,
    tokenizer: Tokenizer,
    windows: list[Window],
    about_text: dict[str, Any],
    shape: Shape,
    backend: Backend,
) -> Inputs:
    """A model that has an oracle is measured only if it agrees with that."""
    announce("opening the model")
    pretrained = blueprint.open(shape)
    about_model = pretrained.identity() | check_agreement(pretrained, windows, shape, backend)
    announce("measuring")
    return Inputs(pretrained, tokenizer, windows, {"model": about_model, "text": about_text}, shape)


def other_text(inputs: Inputs, spec: TextSpec, seq_len: int | None) -> tuple[list[Window], dict[str, Any]]:
    """Its windows for the same model, and what a manifest records of it."""
    return _cut(open_text(*spec), spec, inputs.pretrained, seq_len, cut_windows)[1:]


def open_tokenizer(source: Source, *, for_encoder: bool = False) -> Tokenizer:
    if source.ggufs:
        return tokenizer_of(source)
    way_out = "Transformers writes one with AutoTokenizer.from_pretrained(…).save_pretrained(…)."
    return load_tokenizer(source.require("tokenizer.json", way_out), source.name, for_encoder=for_encoder)


def _cut(
    text: Text,
    spec: TextSpec,
    blueprint: Blueprint,
    seq_len: int | None,
    cut: Callable[..., list[Window]],
    reading: TextOptions = _TO_MEASURE,
) -> tuple[Tokenizer, list[Window], dict[str, Any]]:
    source, model = blueprint.source, blueprint.source.name
    length = window_length(seq_len, blueprint.max_positions, reading.default_window)
    tokenizer = open_tokenizer(source, for_encoder=bool(blueprint.encoder_layers))
    chat_length = seq_len or blueprint.max_positions
    chats = ChatReader(
        model,
        lambda: find_chat_template(source, reading.now),
        tokenizer,
        chat_length,
        is_models_limit=chat_length == blueprint.max_positions,
        parses_arguments=reading.parses_arguments,
    )
    documents: Iterable[Document] = text.documents
    if spec.max_tokens is None and not reading.any_length:
        documents = _within_limit(documents, spec.name, tokenizer, length if cut is cut_prompts else None, chat_length)
    read = chats.read(documents, prompts=cut is cut_prompts, for_encoder=bool(blueprint.encoder_layers))
    windows = cut(read, tokenizer, length, spec.max_tokens, blueprint.start_token)
    if (highest := max(window.text.max() for window in windows)) >= blueprint.vocabulary:
        raise InputError(
            f"{model}: its tokenizer gives token {highest}, but the model has {blueprint.vocabulary}. "
            "Use the tokenizer.json that it was trained with."
        )
    described = describe_windows(windows, spec.name) | text.account() | chats.account()
    for sentence in describe_omissions(described):  # now, while stopping costs nothing
        log.warning("warning: %s", sentence)
    return tokenizer, windows, described


def _within_limit(
    documents: Iterable[Document], name: str, tokenizer: Tokenizer, text_length: int | None, chat_length: int
) -> list[Document]:
    """Counts no more of a text or a conversation than is read. It runs no template, so that a refusal is quick."""
    kept, left = [], MOST_TOKENS_UNASKED
    for document in documents:
        if document.chat and not document.text:
            words, most = "".join(f"{m['role']}\n{m['content']}\n" for m in document.chat.messages), chat_length
        else:
            words, most = document.prompt + document.text, text_length or left + 1
        if (left := left - count_tokens(tokenizer, words, min(most, left + 1))) < 0:
            raise InputError(
                f"{name} has over {MOST_TOKENS_UNASKED:,} tokens, which is the limit without max_tokens. "
                "Say how many to read, as in max_tokens=100000."
            )
        kept.append(document)
    return kept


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
