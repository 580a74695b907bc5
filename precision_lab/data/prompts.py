"""From documents to prompts, which a model is to continue."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from precision_lab.data.texts import Document
from precision_lab.data.tokens import added_tokens, first_ids, tokenise
from precision_lab.data.windows import Window
from precision_lab.errors import InputError


def cut_prompts(
    documents: Iterable[Document | Window],
    tokenizer: Tokenizer,
    length: int,
    max_tokens: int | None = None,
    start_token: int | None = None,
) -> list[Window]:
    """A window for each document: its `prompt`, or else the first `length` tokens of its text.

    A conversation comes as a window already, which ends in its generation prompt.
    `max_tokens` keeps as many whole prompts as fit. With a `start_token`, an encoder reads them.
    """
    prompts, total = [], 0
    for number, document in enumerate(documents):
        window = document if isinstance(document, Window) else _opening(number, document, tokenizer, length)
        tokens = window.tokens
        if not len(tokens):
            raise InputError(f"Document {number + 1} gives no token to continue. Give it a longer prompt.")
        if max_tokens is not None and (total := total + len(tokens)) > max_tokens:
            break
        start = None if start_token is None else np.array([start_token], np.int32)
        prompts.append(window if start is None else replace(window, tokens=start, source=tokens))
    if not prompts:
        raise InputError(f"The first prompt alone has over max_tokens={max_tokens}. Raise that, or lower seq_len.")
    return prompts


def leave_room(prompts: Iterable[Window], new_tokens: int, max_positions: int, unread: int = 0) -> None:
    """The last `unread` tokens need no position."""
    longest = max(len(prompt.tokens) for prompt in prompts)
    if longest + new_tokens - unread > max_positions:
        raise InputError(
            f"A prompt of {longest} tokens and new_tokens={new_tokens} pass the model's {max_positions} positions. "
            "Lower new_tokens, or cut the prompts with seq_len."
        )


def _opening(number: int, document: Document, tokenizer: Tokenizer, length: int) -> Window:
    """A text is cut to `length`, and a prompt is not. What the tokenizer adds at the end, as T5's does, stays there."""
    opening, closing = added_tokens(tokenizer)
    room = length - len(opening) - len(closing)
    ids = first_ids(tokenise(tokenizer, document.prompt or document.text), room + 1)
    if document.prompt and len(ids) > room:
        raise InputError(f"The prompt of document {number + 1} has over {length} tokens. Raise seq_len.")
    return Window(number, np.array([*opening, *ids[:room], *closing], np.int32), is_cut=len(ids) > room)
