"""A model's chat template, run in Jinja's sandbox with what Transformers gives it."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from precision_lab.data.chats import Chat, Message, is_text_parts
from precision_lab.errors import InputError

# Put into a message, to see where the template writes it. Trimming, escaping and JSON leave letters alone.
MARK = "QzjxMarkxjzQ"


@dataclass(frozen=True)
class ChatTemplate:
    model: str
    sources: Mapping[str, str]  # by name: `default`, and perhaps `tool_use`
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # `bos_token` and its like
    now: datetime = field(default_factory=datetime.now)  # one moment, so that all renderings agree

    def render(self, chat: Chat, messages: Sequence[Message], *, prompt: bool = False, tag: str = "") -> str:
        """`messages`, with the variables of `chat`. A `tag` is written at both ends of each generation block."""
        if any(map(_has_parts, messages)) and not self._reads_parts(chat):
            messages = list(map(_joined, messages))
        return self._run(chat, messages=list(messages), add_generation_prompt=prompt, generation_tag=tag)

    def _reads_parts(self, chat: Chat) -> bool:
        """A template that is written for strings may raise on a list, print it, or drop it."""

        def trial(content: Any) -> str:
            roles = dict.fromkeys(message["role"] for message in chat.messages if _has_parts(message))
            asked = [role for role in ("system", "user", "assistant", "tool") if role in roles or role == "user"]
            return self._run(chat, messages=[{"role": role, "content": content} for role in asked])

        try:
            return trial([{"type": "text", "text": MARK}]) == trial(MARK)
        except InputError:
            return False

    def _run(self, chat: Chat, **given: Any) -> str:
        name = "tool_use" if "tools" in chat.variables and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise InputError(
                f"{self.model} has chat templates named {', '.join(self.sources)}, and none named default. "
                "Save the one to use as chat_template.jinja in the model's folder."
            )
        known = {"tools": None, "documents": None, "strftime_now": self.now.strftime, **self.special_tokens}
        try:
            return _compiled(self.sources[name]).render({**known, **chat.variables, **given})
        except jinja2.TemplateSyntaxError as error:
            problem = f"is not valid Jinja (line {error.lineno}: {error.message}). Mend it, or fetch it again"
        except Exception as error:  # a template is a program, and may raise anything
            said = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            problem = f"fails on {chat.where}: {said:.300}. Mend that conversation, or the template"
        raise InputError(f"The chat template of {self.model} {problem}.")


def _has_parts(message: Message) -> bool:
    return is_text_parts(message["content"])


def _joined(message: Message) -> Message:
    return message | {"content": "".join(p["text"] for p in message["content"])} if _has_parts(message) else message


class _Generation(Extension):
    """`{% generation %}`, with which a template says what the assistant wrote."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opening, closing = (nodes.Output([nodes.Name("generation_tag", "load")]) for _ in range(2))
        return nodes.Scope([opening, *body, closing]).set_lineno(line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(source, {"raise_exception": _raise_exception})
