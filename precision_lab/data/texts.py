"""Reading documents from plain text, and from the rows of tables."""

import hashlib
import itertools
import json
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precision_lab.data.chats import CHAT_FIELDS, Chat, check_characters, holds_turns, is_blank, is_null, read_chat
from precision_lab.data.files import data_files, read_characters
from precision_lab.data.rows import holds_rows, plain_name, read_rows, refuse_disguised_rows
from precision_lab.errors import InputError, unknown

log = logging.getLogger(__name__)

BUNDLED = "bundled:"
PYDOC = "bundled:pydoc"  # Python's own reference manual, some 400 kB
_BUNDLED_FOLDER = Path(__file__).with_name("bundled")

# Under a cap on tokens, this many characters are read ahead, and the second number more for each token.
_AHEAD, _AHEAD_PER_TOKEN = 2**24, 16


@dataclass(frozen=True)
class Document:
    text: str
    prompt: str = ""  # read before the text, but not scored
    chat: Chat | None = None  # takes the place of both, for a model that has a chat template

    @property
    def characters(self) -> int:
        messages = self.chat.messages if self.chat else ()
        return sum(len(str(message["content"])) for message in messages) or len(self.prompt) + len(self.text)


@dataclass(frozen=True)
class Text:
    """What `text=` names. Its start has been read and found sound."""

    documents: Iterator[Document]
    skipped_rows: int  # those with nothing in them, in that start
    content_sha256: str  # of its first documents, which no tokenizer, window or way of saving them changes

    def account(self) -> dict[str, Any]:
        """For the manifest."""
        return {"skipped_rows": self.skipped_rows, "content_sha256": self.content_sha256}


def open_text(
    spec: str, encoding: str = "utf-8", field: str = "text", max_tokens: int | None = None, *, prompts: bool = False
) -> Text:
    """The documents of a file, of a folder's files in order of name, or of `bundled:NAME`.

    A row's text is in `field`. With `prompts`, a row needs only its `prompt`. All is read at once, so that a fault
    shows before any other work. Only the rest of a corpus that is far longer than `max_tokens` is left for later.
    """

    def is_usable(document: Document) -> bool:
        if document.chat:
            return bool(document.chat.prompt if prompts else document.chat.replies)
        return bool(document.text or (prompts and document.prompt.strip()))

    rest, start = _documents(spec, encoding, plain_name(field), prompts), []
    left = math.inf if max_tokens is None else _AHEAD + _AHEAD_PER_TOKEN * max_tokens
    for document in rest:
        start.append(document)
        if is_usable(document) and (left := left - document.characters) < 0:
            break
    if not (usable := list(filter(is_usable, start))):
        if any(document.chat for document in start):
            lack = "anything for the assistant to answer" if prompts else "an assistant's turn to score"
            use = "" if prompts else " They serve as prompts for greedy_divergence and engine_mismatch."
            raise InputError(f"No conversation in {spec} has {lack}.{use}")
        if any(document.prompt for document in start):
            raise _only_prompts(spec, field)
        rows = f": no row has anything in `{field}`" if start else ""
        raise InputError(f"{spec} is empty{rows}. Give text= a file or folder with some text in it.")
    return Text(itertools.chain(usable, filter(is_usable, rest)), len(start) - len(usable), _digest(usable))


def read_documents(spec: str, encoding: str = "utf-8", field: str = "text") -> Iterator[Document]:
    return open_text(spec, encoding, field).documents


def _digest(documents: list[Document]) -> str:
    """Of as many as are read ahead under any cap on tokens."""
    digest, left = hashlib.sha256(), _AHEAD
    for document in documents:
        chat = document.chat and [document.chat.messages, document.chat.given, document.chat.variables]
        digest.update(json.dumps([document.prompt, len(document.text), chat], sort_keys=True, default=str).encode())
        digest.update(document.text.encode(errors="surrogatepass"))  # a whole corpus may be one, too long to escape
        if (left := left - document.characters) < 0:
            break
    return digest.hexdigest()


def _documents(spec: str, encoding: str, field: str, prompts: bool) -> Iterator[Document]:
    """Each without its trailing white space. An empty row gives an empty one."""
    if spec.lower() == PYDOC:
        yield _pydoc()
        return
    if spec.startswith(BUNDLED):
        files, encoding, field = [_bundled(spec)], "utf-8", "text"
    else:
        files = data_files(Path(spec).expanduser())
    wanted = list(dict.fromkeys([field, "prompt"]))
    if any(map(holds_rows, files)) and (plain := [path.name for path in files if not holds_rows(path)]):
        log.warning(
            "warning: beside its rows, %s has plain files, which are read as texts: %.200s", spec, ", ".join(plain)
        )
    for path in files:
        if holds_rows(path):
            yield from (_from_row(row, where, field, prompts) for where, row in read_rows(path, encoding, wanted))
        elif content := read_characters(path, encoding).rstrip():
            refuse_disguised_rows(path, content, wanted)
            yield Document(content)
    if field != "text" and files and not any(map(holds_rows, files)):
        log.warning("warning: %s is plain text and is read whole, whatever text_field= names.", spec)


def _pydoc() -> Document:
    from pydoc_data.topics import topics

    # Topics quote one another whole, which would put held-out text into a training set.
    paragraphs = (paragraph.rstrip() for _, topic in sorted(topics.items()) for paragraph in topic.split("\n\n"))
    return Document("\n\n".join(dict.fromkeys(paragraphs)).rstrip())


def _bundled(spec: str) -> Path:
    bundled = {BUNDLED + path.stem: path for path in sorted(_BUNDLED_FOLDER.iterdir())}
    if spec.lower() not in bundled:
        raise unknown("text", spec, [*bundled, PYDOC])
    return bundled[spec.lower()]


def _from_row(row: Any, where: str, field: str, prompts: bool) -> Document:
    if not isinstance(row, dict) or not row:
        row = {field: None if row in ({}, []) else row}
    # Of two names that differ in their case alone, the one that is spelt as asked wins.
    fields = {plain_name(key): value for key, value in row.items()} | row
    if name := _chat_field(fields, field):
        chat = read_chat(fields, name, where)
        prompt, text = (
            v if isinstance(v, str) and not holds_turns(v) else "" for v in map(fields.get, ["prompt", name])
        )
        is_plain = prompt or is_blank(fields.get("prompt"))
        return Document(text.rstrip() if is_plain else "", prompt, chat if chat.messages else None)
    if field not in fields and not (prompts and "prompt" in fields and field == "text"):
        if "role" in fields:
            raise InputError(f'{where} is a single message. Give each conversation one row: {{"messages": […]}}.')
        if [*map(plain_name, row)] == ["prompt"]:
            raise _only_prompts(where, field)
        raise InputError(
            f"{where} has no `{field}` field. It has: {', '.join(row):.200}. Name the one to read with text_field=."
        )
    prompt = "" if field == "prompt" else _string(fields.get("prompt"), "prompt", where)
    return Document(_string(fields.get(field), field, where).rstrip(), prompt)


def _chat_field(fields: dict[str, Any], field: str) -> str | None:
    """The field that makes a row a conversation. A string in `text` is always plain text."""
    value = fields.get(field)
    if holds_turns(value) and not (field == "text" and isinstance(value, str)):
        return field
    if field == "text" and is_blank(value):
        names = [name for name in CHAT_FIELDS if name in fields and (name != "completion" or "prompt" in fields)]
        if field in fields:  # beside an empty text, a column of another meaning may have such a name
            names = [name for name in names if holds_turns(fields[name])]
        if names:
            return min(names, key=lambda name: is_blank(fields[name]))
    return field if holds_turns(fields.get("prompt")) and (field in fields or field == "text") else None


def _string(value: Any, field: str, where: str) -> str:
    if is_null(value) or value == []:
        return ""
    if not isinstance(value, str):
        raise InputError(f"{where}: `{field}` must be a string, not {value!r:.40}. Mend it, or change text_field=.")
    check_characters(value, where)
    return value


def _only_prompts(where: str, field: str) -> InputError:
    return InputError(
        f"{where} has a `prompt` and no `{field}` to score, which serves only studies that generate. "
        "To score the prompts themselves, give text_field=prompt."
    )
