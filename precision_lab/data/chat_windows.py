"""From conversations to windows, through a model's chat template.

Tokens follow the model's `tokenizer.json`. For SmolLM2, `AutoTokenizer` in Transformers 5.27 drops that file's rule for
digits, and so splits white space before a digit differently. A template that writes the date gives other tokens on
another day.
"""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from precision_lab.data.chats import Chat
from precision_lab.data.templates import ChatTemplate
from precision_lab.data.texts import Document
from precision_lab.data.turns import Rendering
from precision_lab.data.windows import Window
from precision_lab.errors import InputError

log = logging.getLogger(__name__)


class ChatReader:
    """Makes one window of each conversation, and counts those that do not fit. Other documents pass through.

    `find_template` is called at the first conversation, so that plain texts fetch nothing.
    """

    def __init__(
        self, model: str, find_template: Callable[[], ChatTemplate | None], tokenizer: Tokenizer, length: int
    ) -> None:
        self._model, self._template = model, functools.cache(find_template)
        self._tokenizer, self._length = tokenizer, length
        self._special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
        self._chats, self._cut, self._longest, self._fits = 0, 0, 0, False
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
                self._chats += 1
                for role in document.chat.strangers:
                    self._warn(f"the role {role!r:.40} goes to the chat template as it is, and is not the assistant.")
                yield (self._prompt if prompts else self._scored)(number, document.chat, template)
            else:
                way_out = "Name an instruction-tuned model, put a chat_template.jinja in this one's folder"
                plain = without_template(document, self._model, way_out, prompts=prompts)
                self._warn(f"{self._model} has no chat template, so prompts and completions are read as they are.")
                yield plain
        if self._cut and not self._fits:
            raise InputError(
                f"No assistant's turn begins within seq_len={self._length} tokens. "
                f"The longest conversation has {self._longest:,}. Raise seq_len."
            )

    def account(self) -> dict[str, int]:
        """For the manifest, once the documents are read. It warns of what was cut."""
        if self._cut:
            self._warn(
                f"{self._cut:,} of {self._chats:,} conversations run past seq_len={self._length}, and what "
                f"the assistant says beyond that is not scored. The longest has {self._longest:,} tokens."
            )
        return {"chats": self._chats, "cut_chats": self._cut} if self._chats else {}

    def _scored(self, number: int, chat: Chat, template: ChatTemplate) -> Window:
        rendering = Rendering(template, chat, self._special)
        if rendering.lacks_calls():
            self._warn(f"the chat template of {self._model} leaves out tool calls, so they are not scored.")
        encoding = self._tokenizer.encode(rendering.text, add_special_tokens=False)  # the template writes its own
        starts, ends = np.reshape(encoding.offsets, (-1, 2)).T
        is_reply = np.zeros(len(encoding), bool)
        for start, end in rendering.replies():
            is_reply |= (ends > start) & (starts < end)
        whole = Window(number, np.array(encoding.ids, np.int32), picked=np.flatnonzero(is_reply[1:]))
        # A later window would lack the turns before it, which is not how the model ever reads a conversation.
        window = whole.first(self._length)
        self._cut += len(window.scored) < len(whole.scored)
        self._longest = max(self._longest, len(encoding))
        self._fits |= bool(len(window.scored))
        return window if len(window.scored) else window.first(0)

    def _prompt(self, number: int, chat: Chat, template: ChatTemplate) -> Window:
        ids = self._tokenizer.encode(template.render(chat, chat.prompt, prompt=True), add_special_tokens=False).ids
        return Window(number, np.array(ids, np.int32))


def without_template(document: Document, model: str, way_out: str, *, prompts: bool = False) -> Document:
    """A row whose prompt and completion are strings can be read as they stand. Messages cannot."""
    if document.chat and not (document.text or (prompts and document.prompt)):
        raise InputError(
            f"{document.chat.where} is a conversation, and {model} has no chat template. {way_out}, "
            "or write the turns out in `prompt` and `text`."
        )
    return replace(document, chat=None)
