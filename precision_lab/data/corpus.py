"""Text to train on: a tokenizer made for it, and a held-out part."""

import re
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from precision_lab.data.texts import Document
from precision_lab.data.windows import Window, count_targets
from precision_lab.errors import InputError

# The trainer holds hundreds of bytes for each character of a piece. It splits words at these ends anyway.
_PIECE = re.compile(r".{1,65536}(?:\Z|(?<=\S)(?=[ \t\n]))|.{1,65536}", re.DOTALL)


def train_tokenizer(documents: Iterable[Document], vocabulary: int) -> Tokenizer:
    """A byte-level BPE of at most `vocabulary` tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocabulary, initial_alphabet=alphabet, show_progress=False)
    pieces = (piece[0] for document in documents for piece in _PIECE.finditer(document.prompt + document.text))
    tokenizer.train_from_iterator(pieces, trainer)
    return tokenizer


def hold_out(windows: Sequence[Window], eval_tokens: int) -> tuple[list[Window], list[Window]]:
    """Windows to train on, and evenly spaced ones to evaluate on: a tenth, or about `eval_tokens` if that is less."""
    usable = [window for window in windows if count_targets(window.targets)]
    if len(usable) < 2:
        raise InputError("The text fills under two windows, and one must be held out. Give more, or lower seq_len.")
    mean_length = sum(len(window.text) for window in usable) / len(usable)
    count = max(1, min(len(usable) // 10, round(eval_tokens / mean_length)))
    chosen = {(2 * i + 1) * (len(usable) - 1) // (2 * count) for i in range(count)}
    return [window for i, window in enumerate(usable) if i not in chosen], [usable[i] for i in sorted(chosen)]
