"""Where the assistant's turns lie in a rendered conversation.

Few templates say so. Nor need a conversation begin as its first turns do by themselves: templates drop old reasoning,
and move the system's words. So the whole is rendered again with a mark in one message, and what follows the mark
shows how far from the end that message lies.
"""

import contextlib
import itertools
from collections.abc import Collection
from dataclasses import replace
from typing import NoReturn

from precision_lab.data.chats import Chat, Message
from precision_lab.data.excerpts import Excerpt, Span, shared_length, spans_by_excerpts
from precision_lab.data.templates import MARK, ChatTemplate, Rejected, with_marked_calls

_SHORT = 40  # messages, up to which excerpts save no time


class Rendering:
    """A conversation's `text`. `special` are the tokenizer's special tokens, one of which ends a turn as a rule."""

    def __init__(self, template: ChatTemplate, chat: Chat, special: Collection[str]) -> None:
        self._template, self._chat, self._special = template, chat, special
        self.text = template.render(chat, chat.messages)

    def replies(self) -> list[Span]:
        """The characters of each turn to score: from its generation prompt's end through the token that ends it."""
        spans = self._tagged() or self._by_excerpts() or self._spans(self._chat.replies)
        if any(later < earlier for earlier, later in itertools.pairwise(itertools.chain(*spans))):
            self._give_up()
        return spans

    def _by_excerpts(self) -> list[Span] | None:
        def read(messages: list[Message], replies: list[int]) -> Excerpt:
            excerpt = Rendering(self._template, replace(self._chat, messages=tuple(messages)), self._special)
            return Excerpt(excerpt.text, excerpt._spans(replies))

        if len(self._chat.messages) > _SHORT:
            with contextlib.suppress(Rejected):  # an excerpt may break a rule that the whole keeps
                return spans_by_excerpts(self._chat.messages, set(self._chat.replies), self.text, read)
        return None

    def _spans(self, replies: list[int]) -> list[Span]:
        return [(self._start(i), self._end(i)) for i in replies]

    def _tagged(self) -> list[Span]:
        """What the template's own generation blocks hold, if it has any."""
        chat = self._chat
        pieces = self._template.render(chat, chat.messages, tag=MARK).split(MARK)
        if "".join(pieces) != self.text:
            return []
        edges = list(itertools.accumulate(map(len, pieces)))
        given = self._template.render(chat, chat.prompt, tag=MARK).count(MARK) // 2 if chat.given else 0
        return list(zip(edges[::2], edges[1::2], strict=False))[given:]

    def _start(self, i: int) -> int:
        before, start = self._chat.messages[:i], 0
        if any(message["role"] == "user" for message in before):
            prompt = self._template.render(self._chat, before, prompt=True)
            start = len(prompt) if self.text.startswith(prompt) else self._start_after_rewriting(i)
            if prompt != self._template.render(self._chat, before):
                return start
        # With no generation prompt to go by, all that stands before the content is the turn's header.
        header, found, _ = self._render({i: self._saying(i, MARK)}).partition(MARK)
        if not found and not start:
            self._give_up()
        return max(start, shared_length(header, self.text)) if found and header[start:].strip() else start

    def _start_after_rewriting(self, i: int) -> int:
        # Templates look at how a message begins and ends, so the mark goes in its middle.
        said = content if isinstance(content := self._chat.messages[i - 1]["content"], str) else ""
        marked = {i - 1: self._saying(i - 1, said[: len(said) // 2] + MARK + said[len(said) // 2 :])}
        prompt, rest = self._after_mark(self._render(marked, i, prompt=True)), self._after_mark(self._render(marked))
        header = shared_length(prompt, rest)
        if header < len(prompt):  # it opens what old turns lack, such as <think>, and a reply may begin alike by chance
            other = self._after_mark(self._render(marked | {i: self._saying(i, "a")}))
            header = min(header, shared_length(prompt, other))
        return self._place_of(rest[header:])

    def _end(self, i: int) -> int:
        message = self._chat.messages[i]
        marked = {i: with_marked_calls(message)}
        if not (ends_in_call := "tool_calls" in message and MARK in (text := self._render(marked))):
            marked = {i: self._saying(i, MARK)}
            text = self._render(marked)
        rest = self._after_mark(text)
        if not ends_in_call and (token := max(filter(rest.lstrip().startswith, self._special), key=len, default="")):
            return self._place_of(rest.partition(token)[2])
        # Otherwise the turn ends as it would if it were the last.
        closing = self._after_mark(self._render(marked, i + 1)).rstrip()
        return self._place_of(rest[shared_length(closing, rest) :])

    def _saying(self, i: int, content: str) -> Message:
        return self._chat.messages[i] | {"content": content}

    def _render(self, changed: dict[int, Message], stop: int | None = None, *, prompt: bool = False) -> str:
        messages = [changed.get(i, message) for i, message in enumerate(self._chat.messages[:stop])]
        return self._template.render(self._chat, messages, prompt=prompt)

    def _after_mark(self, text: str) -> str:
        return text.rpartition(MARK)[2] if MARK in text else self._give_up()

    def _place_of(self, rest: str) -> int:
        return len(self.text) - len(rest) if self.text.endswith(rest) else self._give_up()

    def _give_up(self) -> NoReturn:
        raise Rejected(
            f"{self._chat.where}: the assistant's turns cannot be found in what the chat template of "
            f"{self._template.model} writes. Put {{% generation %}} and {{% endgeneration %}} around them there."
        )
