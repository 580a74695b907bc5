"""From conversations to windows, through a model's chat template.

Tokens follow the model's `tokenizer.json`. For SmolLM2, `AutoTokenizer` in Transformers 5.27 drops that file's rule for
digits, and so splits white space before a digit differently. A template that writes the date gives other tokens on
another day.
"""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from precision_lab.data.chats import Chat
from precision_lab.data.templates import ChatTemplate
from precision_lab.data.texts import Document
from precision_lab.data.tokens import Tokens, first_ids, tokenise
from precision_lab.data.turns import Rendering
from precision_lab.data.unwritten import count_unwritten
from precision_lab.data.windows import Window
from precision_lab.errors import InputError

log = logging.getLogger(__name__)


class ChatReader:
    """Makes one window of each conversation, of up to `length` tokens, and counts what is lost on the way.

    Other documents pass through. `find_template` is called at the first conversation, so plain texts fetch nothing.
    """

    def __init__(
        self,
        model: str,
        find_template: Callable[[], ChatTemplate | None],
        tokenizer: Tokenizer,
        length: int,
        *,
        is_models_limit: bool = False,
        parses_arguments: bool = True,
    ) -> None:
        self._model, self._template = model, functools.cache(find_template)
        self._tokenizer, self._length, self._parses_arguments = tokenizer, length, parses_arguments
        self._limit = f"the model's limit of {length:,} tokens" if is_models_limit else f"seq_len={length} tokens"
        self._way_out = "Shorten it" if is_models_limit else "Raise seq_len"
        self._special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
        self._chats, self._longest, self._fits = 0, 0, False
        self._lost: Counter[str] = Counter()
        self._warn = functools.cache(lambda words: log.warning("warning: %s", words))

    def read(
        self, documents: Iterable[Document], *, prompts: bool, for_encoder: bool = False
    ) -> Iterator[Document | Window]:
        for number, document in enumerate(documents):
            if document.chat is None:
                yield document
            elif template := self._template():
                if for_encoder:
                    raise InputError(
                        f"{self._model} is an encoder-decoder, for which conversations are not implemented. "
                        "Write the turns out in `prompt` and `text`."
                    )
                chat = replace(document.chat, messages=document.chat.prompt) if prompts else document.chat
                chat = template.with_parts_joined(chat)
                chat = template.with_arguments_parsed(chat) if self._parses_arguments else chat
                window = (self._prompt if prompts else self._scored)(number, chat, template)
                self._count(chat, template)
                yield window
            else:
                way_out = "Name an instruction-tuned model, put a chat_template.jinja in this one's folder"
                plain = without_template(document, self._model, way_out, self._lost, prompts=prompts)
                self._warn(f"{self._model} has no chat template, so prompts and completions are read as they are.")
                yield plain
        if self._lost["cut_chats"] and not self._fits:
            raise InputError(
                f"No assistant's turn begins within {self._limit}. "
                f"The longest conversation has {self._longest:,}. {self._way_out}."
            )

    def account(self) -> dict[str, int]:
        """For the manifest, once the documents are read."""
        counts = {"chats": self._chats, "chat_limit": self._length, "longest_chat": self._longest, "cut_chats": 0}
        return (counts if self._chats else {}) | +self._lost

    def _count(self, chat: Chat, template: ChatTemplate) -> None:
        self._chats += 1
        self._lost.update(count_unwritten(template, chat), stranger_turns=len(chat.strangers))
        for role in chat.strangers:
            self._warn(f"the role {role!r:.40} goes to the chat template as it is, and is not the assistant.")

    def _scored(self, number: int, chat: Chat, template: ChatTemplate) -> Window:
        rendering = Rendering(template, chat, self._special)
        spans = np.reshape(rendering.replies(), (-1, 2))
        pieces = [(piece.ids, _overlaps(piece, spans)) for piece in tokenise(self._tokenizer, rendering.text)]
        ids, is_reply = map(np.concatenate, zip(*pieces, strict=True))
        # A later window would lack the turns before it, which is not how the model ever reads a conversation.
        window = Window(number, ids[: self._length].copy(), picked=np.flatnonzero(is_reply[1 : self._length]))
        self._lost["cut_chats"] += bool(is_reply[self._length :].any())
        self._lost["unanswered_chats"] += not is_reply[1:].any()
        self._longest = max(self._longest, len(ids))
        self._fits |= bool(len(window.scored))
        return window if len(window.scored) else window.first(0)

    def _prompt(self, number: int, chat: Chat, template: ChatTemplate) -> Window:
        ids = first_ids(tokenise(self._tokenizer, template.render(chat, chat.messages, prompt=True)), self._length + 1)
        if len(ids) > self._length:
            raise InputError(f"The prompt of document {number + 1} runs past {self._limit}. {self._way_out}.")
        self._longest = max(self._longest, len(ids))
        return Window(number, ids)


def _overlaps(tokens: Tokens, spans: np.ndarray) -> np.ndarray:
    """For each token, whether it has a character in any of `spans`, which are in order."""
    begun = np.searchsorted(spans[:, 0], tokens.ends, "left")
    ended = np.searchsorted(spans[:, 1], tokens.starts, "right")
    return begun > ended


def without_template(
    document: Document, model: str, way_out: str, lost: Counter[str], *, prompts: bool = False
) -> Document:
    """A row whose prompt and completion are strings can be read as they stand. Messages cannot."""
    if document.chat and not (document.text or (prompts and document.prompt)):
        raise InputError(
            f"{document.chat.where} is a conversation, and {model} has no chat template. {way_out}, "
            "or write the turns out in `prompt` and `text`."
        )
    if document.chat and (document.chat.variables or document.chat.messages[0]["role"] == "system"):
        lost["rows_without_system"] += 1
    return replace(document, chat=None)
