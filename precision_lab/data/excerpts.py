"""Finding the turns of a long conversation in short excerpts of it.

To find one turn takes several renderings, so to find all in the whole would take time by the square of its length.
Most templates treat only three exchanges specially: the first, the last, and that of the user's last words. Those are
the frame. Each other exchange is rendered inside the frame alone, and what it adds is cut out. If the frame and those
pieces make up the whole text, then a turn lies in the whole where it lies in its piece.
"""

import itertools
import os
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from precision_lab.data.chats import Message

Span = tuple[int, int]

_LONGEST_EXCHANGE = 8  # messages, after which an agent's run of tool calls is cut too


class Excerpt(NamedTuple):
    text: str
    spans: list[Span]  # of the turns that were asked for


def spans_by_excerpts(
    messages: Sequence[Message],
    replies: Collection[int],
    whole: str,
    read: Callable[[list[Message], list[int]], Excerpt],
) -> list[Span] | None:
    """Where `replies` lie in `whole`, or None if the template does not write exchanges independently of each other.

    `read` renders some messages, and finds those of the given numbers among them.
    """
    exchanges = _exchanges(messages)
    last_asked = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
    frame = [each for each in exchanges if 0 in each or last_asked in each or len(messages) - 1 in each]

    def inside_frame(exchange: range) -> Excerpt:
        numbers = sorted({*itertools.chain(*frame), *exchange})
        return read([messages[i] for i in numbers], [numbers.index(i) for i in exchange if i in replies])

    bare = inside_frame(range(0)).text
    pieces, spans, taken, added = [], [], 0, 0  # `taken` characters of the frame are among `pieces`, with `added` more
    for is_frame, group in itertools.groupby(exchanges, frame.__contains__):
        place = len(bare)  # where the group's pieces go into the frame
        excerpts = list(map(inside_frame, group))
        if not is_frame:
            place = min(shared_length(bare, excerpt.text) for excerpt in excerpts)
            pieces.append(bare[taken:place])
            taken = place
        for text, found in excerpts:
            spans += [(start + added, end + added) for start, end in found]
            length = len(text) - len(bare)
            if text[place + length :] != bare[place:]:
                return None
            pieces.append(text[place : place + length])
            added += length
    return spans if "".join(pieces) + bare[taken:] == whole else None


def _exchanges(messages: Sequence[Message]) -> list[range]:
    """Each but the last ends with the assistant's words."""
    starts = [0]
    for i, (before, message) in enumerate(itertools.pairwise(messages), 1):
        is_due = message["role"] == "user" or i - starts[-1] >= _LONGEST_EXCHANGE
        if is_due and before["role"] == "assistant" and message["role"] != "assistant":
            starts.append(i)
    return list(itertools.starmap(range, itertools.pairwise([*starts, len(messages)])))


def shared_length(first: str, second: str) -> int:
    """Of their common start."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (characters are meant)
