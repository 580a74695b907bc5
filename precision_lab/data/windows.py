"""From documents to windows of tokens, and from windows to batches of a few shapes."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, processors

from precision_lab.data.sizes import BATCH_TOKENS, WINDOW_TOKENS
from precision_lab.data.texts import Document
from precision_lab.data.tokens import added_tokens, first_ids, tokenise
from precision_lab.errors import InputError

NO_TARGET = -1
# A batch that is wider than the first is padded to a multiple of the second, so that attention can cut it.
LONG_WINDOW, QUERY_RUN = 1024, 128

_NARROWEST_BATCH = 32


@dataclass(frozen=True)
class Window:
    document: int
    tokens: np.ndarray
    first_scored: int = 0  # positions before it only predict the prompt
    source: np.ndarray | None = None  # what an encoder reads; `tokens` then begin with the decoder's start token
    picked: np.ndarray | None = None  # if only some positions are scored: those, in order
    is_cut: bool = False  # a prompt that is only the opening of a text

    @property
    def text(self) -> np.ndarray:
        """The tokens that came from the document, whichever side reads them."""
        return self.tokens if self.source is None else np.concatenate([self.source, self.tokens[1:]])

    @property
    def scored(self) -> np.ndarray:
        return np.arange(self.first_scored, len(self.tokens)) if self.picked is None else self.picked

    @property
    def targets(self) -> np.ndarray:
        """The next token at each scored position. The window's last has none."""
        return np.concatenate([self.tokens[1:], [NO_TARGET]]).astype(np.int32)[self.scored]

    def first(self, count: int | None) -> "Window":
        """Its first `count` tokens. A position is picked for the token after it, and goes with that one."""
        tokens = self.tokens[:count]
        picked = None if self.picked is None else self.picked[self.picked + 1 < len(tokens)]
        return replace(self, tokens=tokens, picked=picked)


@dataclass(frozen=True)
class Batch:
    """Windows padded to one shape.

    Padding repeats a window's first token at position 0. It thus computes only values that the window
    holds anyway, and can add no overflow, NaN or peak of its own. Spare rows repeat the first.
    """

    windows: tuple[int, ...]  # for each row in use, its window's number
    tokens: np.ndarray
    positions: np.ndarray
    is_scored: np.ndarray
    targets: np.ndarray  # NO_TARGET where a position is not scored or has no next token
    source: "Batch | None" = None  # the same rows as an encoder reads them; `is_scored` there marks real tokens

    @property
    def size(self) -> int:
        """Slots on both sides, padding included."""
        return self.tokens.size + (self.source.size if self.source else 0)


def load_tokenizer(path: Path, model: str, *, for_encoder: bool = False) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{model}: {path.name} cannot be read ({error}). Fetch it again.") from None
    # A file may carry the settings of whoever saved it.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # Transformers closes T5's inputs even where the file does not say so.
    if for_encoder and not added_tokens(tokenizer)[1] and (end := tokenizer.token_to_id("</s>")) is not None:
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", end)])
    return tokenizer


def window_length(asked: int | None, limit: int, default: int = WINDOW_TOKENS) -> int:
    if asked is not None and asked > limit:
        raise InputError(f"seq_len={asked} is longer than the model allows. Use seq_len={limit} or less.")
    return asked or min(default, limit)


def cut_windows(
    documents: Iterable[Document | Window],
    tokenizer: Tokenizer,
    length: int,
    max_tokens: int | None = None,
    start_token: int | None = None,
    *,
    closes_sources: bool = True,
) -> list[Window]:
    """Windows of at most `length` tokens, `max_tokens` in all. None spans two documents.

    A conversation comes as a window already.
    A `start_token` makes the others an encoder-decoder's: the encoder reads the prompt, or else the first half.
    A half is closed as the tokenizer closes any input, with T5's `</s>`, on top of `length` and `max_tokens`.
    """
    windows, left = [], max_tokens
    closing = added_tokens(tokenizer)[1] if closes_sources else []
    cut = _windows_of if start_token is None else _prompted_windows_of
    for number, document in enumerate(documents):
        for window in [document] if isinstance(document, Window) else cut(number, document, tokenizer, length, left):
            kept = window.first(left)
            taken = len(kept.tokens)
            if len(kept.scored):
                if start_token is not None and isinstance(document, Document):
                    kept = _split(kept, bool(document.prompt), start_token, closing)
                windows.append(kept)
            if left is not None and not (left := left - taken):
                break
        if left == 0:
            break
    if not windows:
        raise InputError("No token is left to score. Give a longer text, or raise max_tokens.")
    return windows


def describe_windows(windows: Sequence[Window], name: str) -> dict[str, Any]:
    """The identity of a text, as the model saw it. `tokens` counts all that is read, prompts included."""
    digest = hashlib.sha256()
    for window in windows:
        opening = window.first_scored if window.source is None else -len(window.source)
        digest.update(np.append([opening, len(window.text)], window.text).astype("<i4").tobytes())
        if window.picked is not None:
            digest.update(np.append([len(window.picked)], window.picked).astype("<i4").tobytes())
    cut = sum(window.is_cut for window in windows)
    return {
        "name": name,
        "documents": len({window.document for window in windows}),
        "windows": len(windows),
        "longest_window": max(len(window.text) for window in windows),
        "tokens": sum(len(window.text) for window in windows),
        "scored_tokens": sum(len(window.scored) for window in windows),
        "sha256": digest.hexdigest(),
    } | ({"cut_texts": cut} if cut else {})


def count_targets(targets: np.ndarray) -> int:
    """The tokens that a next-token loss scores."""
    return int(np.count_nonzero(targets != NO_TARGET))


def count_predicted(windows: Sequence[Window]) -> int:
    return sum(count_targets(window.targets) for window in windows)


def make_batches(windows: Sequence[Window], tokens_per_batch: int = BATCH_TOKENS) -> list[Batch]:
    """Each shape costs a compilation for each regime, so widths are the longest window's, quartered."""
    longest = max(len(window.tokens) for window in windows)
    quartered = (math.ceil(longest / 4**times) for times in range(1, 8))
    widths = [longest, *(width for width in quartered if width >= _NARROWEST_BATCH)]
    widths = [QUERY_RUN * math.ceil(width / QUERY_RUN) if width > LONG_WINDOW else width for width in widths]
    by_width: dict[int, list[int]] = {}
    for number, window in enumerate(windows):
        by_width.setdefault(min(width for width in widths if width >= len(window.tokens)), []).append(number)
    batches = []
    for width, numbers in by_width.items():
        source_width = longest_source([windows[number] for number in numbers])
        rows = min(max(1, tokens_per_batch // (width + source_width)), len(numbers))
        batches += [pad(windows, group, rows, width, source_width) for group in in_groups(numbers, rows)]
    return batches


def in_groups(numbers: Sequence[int], size: int) -> list[Sequence[int]]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def longest_source(windows: Sequence[Window]) -> int:
    return max((len(window.source) for window in windows if window.source is not None), default=0)


def pad(windows: Sequence[Window], numbers: Sequence[int], rows: int, width: int, source_width: int = 0) -> Batch:
    """The windows of those numbers as one batch, of `rows` by `width`."""
    batch = _pad({number: windows[number] for number in numbers}, rows, width)
    sources = {n: Window(windows[n].document, source) for n in numbers if (source := windows[n].source) is not None}
    return replace(batch, source=_pad(sources, rows, source_width)) if sources else batch


def _pad(windows: Mapping[int, Window], rows: int, width: int) -> Batch:
    numbers = list(windows)
    tokens, positions = np.zeros((2, rows, width), np.int32)
    is_scored, targets = np.zeros((rows, width), bool), np.full((rows, width), NO_TARGET, np.int32)
    for row in range(rows):
        window = windows[numbers[row if row < len(numbers) else 0]]
        positions[row, : len(window.tokens)] = np.arange(len(window.tokens))
        tokens[row] = window.tokens[positions[row]]
        if row < len(numbers):
            is_scored[row, window.scored], targets[row, window.scored] = True, window.targets
    return Batch(tuple(numbers), tokens, positions, is_scored, targets)


def _windows_of(
    number: int, document: Document, tokenizer: Tokenizer, length: int, wanted: int | None
) -> Iterator[Window]:
    opening, closing = added_tokens(tokenizer)
    pieces, prompt = [], 0
    for piece in tokenise(tokenizer, document.prompt + document.text):
        pieces.append(piece.ids)
        prompt += int(np.count_nonzero(piece.ends <= len(document.prompt))) if document.prompt else 0
        _leave_room(number, len(opening) + prompt, length)
        if wanted is not None and (wanted := wanted - len(piece.ids)) < -length:
            break
    body = np.concatenate([*pieces, np.array(closing, np.int32)])
    room = length - len(opening)
    for start in range(0, len(body), room):
        first_scored = len(opening) + prompt - 1 if prompt and not start else 0
        yield Window(number, np.concatenate([np.array(opening, np.int32), body[start : start + room]]), first_scored)


def _prompted_windows_of(
    number: int, document: Document, tokenizer: Tokenizer, length: int, wanted: int | None
) -> Iterator[Window]:
    """An encoder's prompt is encoded by itself, special tokens and all, and opens every window of its text."""
    opening, closing = added_tokens(tokenizer)
    prompt = [*opening, *first_ids(tokenise(tokenizer, document.prompt), length), *closing] if document.prompt else []
    _leave_room(number, len(prompt), length)
    for window in _windows_of(number, Document(document.text), tokenizer, length - len(prompt), wanted):
        yield Window(number, np.array([*prompt, *window.tokens], np.int32), max(len(prompt) - 1, 0))


def _split(window: Window, has_prompt: bool, start_token: int, closing: list[int]) -> Window:
    cut = window.first_scored + 1 if has_prompt else max(1, len(window.tokens) // 2)
    source = window.tokens[:cut].tolist()
    if source[len(source) - len(closing) :] != closing:  # a prompt is closed already
        source += closing
    return Window(window.document, np.insert(window.tokens[cut:], 0, start_token), source=np.array(source, np.int32))


def _leave_room(number: int, taken: int, length: int) -> None:
    if taken >= length:
        raise InputError(
            f"Document {number + 1} has {taken:,} or more tokens before its text, which fill a window. Raise seq_len."
        )
