"""Conversations, in the forms that datasets give them."""

import ast
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from precision_lab.errors import InputError
from precision_lab.records import listed

Message = dict[str, Any]

CHAT_FIELDS = ("messages", "conversations", "conversation", "completion")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # servers and templates know it by three names
_ANSWER_FIELDS = ("response", "completion")
_ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "ai", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function_response"], "tool"),
    **{role: role for role in ("system", "developer", "function", "ipython")},
}
_TURNS_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|tool_calls|name|reasoning\w*)["']\s*:""")


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    given: int = 0  # so many messages are a row's `prompt`, whoever speaks in them
    variables: Mapping[str, Any] = field(default_factory=dict)  # what else the template is told, such as `tools`
    where: str = field(default="", compare=False)
    columns: tuple[str, ...] = field(default=(), compare=False)  # those of its row that the turns came from

    @property
    def replies(self) -> list[int]:
        """The numbers of the messages to score."""
        return [i for i, message in enumerate(self.messages) if i >= self.given and message["role"] == "assistant"]

    @property
    def strangers(self) -> list[str]:
        """Roles that are not known here. A template may know them, or they may be misspelt."""
        return [message["role"] for message in self.messages if message["role"] not in _ROLES]

    @property
    def prompt(self) -> tuple[Message, ...]:
        """What a model is to answer: the row's `prompt`, or else all but the assistant's last words."""
        others = (i + 1 for i, message in enumerate(self.messages) if message["role"] != "assistant")
        return self.messages[: self.given or max(others, default=0)]


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas' null


def is_blank(value: Any) -> bool:
    return is_null(value) or value == [] or (isinstance(value, str) and value.strip() in ("", "[]"))


def holds_turns(value: Any) -> bool:
    """Whether `value` is a list of messages, or a cell that spells one."""
    if isinstance(value, str):
        return bool(_TURNS_IN_A_CELL.match(value))
    turns = value if isinstance(value, list) else []
    first = _from_langchain(turns[0]) if turns else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def read_chat(fields: Mapping[str, Any], name: str, where: str) -> Chat:
    """The conversation in a row's field `name`.

    If the assistant opens it, it answers the row's `prompt`. A `response` or a `completion` beside it is its last turn.
    """
    turns = _messages(fields.get(name), name, where, "assistant" if name not in CHAT_FIELDS[:-1] else None)
    answers = name != "prompt" and (not turns or turns[0]["role"] == "assistant")
    prompt = _messages(fields.get("prompt"), "prompt", where, "user") if answers else []
    columns = [name, "prompt"] if prompt else [name]
    is_answer = bool(turns) and all(message["role"] == "assistant" for message in turns)
    beside = [each for each in _ANSWER_FIELDS if each != name and not is_blank(fields.get(each))]
    if beside and not is_answer:
        turns += _last_turns(fields[beside[0]], beside[0], where, turns)
        columns.append(beside[0])
    messages = [*prompt, *turns]
    system = fields.get("system")
    if messages and messages[0]["role"] != "system" and isinstance(system, str) and system.strip():
        messages.insert(0, {"role": "system", "content": system})
    variables = _structure(fields.get("chat_template_kwargs"), dict, "chat_template_kwargs", where)
    if tools := _structure(fields.get("tools"), list, "tools", where):
        variables = variables | {"tools": [_structure(tool, dict, "tools", where) for tool in tools]}
    check_characters(json.dumps([messages, variables], ensure_ascii=False, default=str), where)
    return Chat(tuple(messages), len(messages) - len(turns) if prompt else 0, variables, where, tuple(columns))


def check_characters(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a surrogate pair, which is no character.") from None


def _last_turns(value: Any, name: str, where: str, before: list[Message]) -> list[Message]:
    """None where `value` only repeats how the conversation ends."""
    if isinstance(value, dict):
        value = [{"role": "assistant"} | value]
    turns = _messages(str(value) if type(value) in (int, float) else value, name, where, "assistant")
    said, ending = ([(m["role"], str(m["content"]).strip()) for m in each] for each in (turns, before[-len(turns) :]))
    return [] if said == ending else turns


def _messages(value: Any, name: str, where: str, speaker: str | None) -> list[Message]:
    """A plain string is what `speaker` says."""
    if speaker and isinstance(value, str) and not is_blank(value) and not holds_turns(value):
        return [{"role": speaker, "content": value}]
    turns = _structure(value, list, name, where)
    return [_message(turn, f"{where}: message {number} of `{name}`") for number, turn in enumerate(turns, 1)]


def _structure(value: Any, kind: type, name: str, where: str) -> Any:
    """A list or a mapping, which a cell may spell in JSON, or as pandas does."""
    if is_blank(value):
        return kind()
    for read in (json.loads, ast.literal_eval):
        try:
            value = read(value.strip()) if isinstance(value, str) else value
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    if not isinstance(value, kind):
        wanted = "array" if kind is list else "object"
        raise InputError(
            f"{where}: `{name}` must be a JSON {wanted}, not {kind_of(value)}. Mend it, or give text_field=."
        )
    return value


def _message(turn: Any, where: str) -> Message:
    turn = _from_langchain(turn)
    message = {key: value for key, value in turn.items() if not is_null(value)} if isinstance(turn, dict) else {}
    if "function_call" in message and not message.get("tool_calls"):  # as the OpenAI API first had it
        call = _structure(message.pop("function_call"), dict, "function_call", where)
        message["tool_calls"] = [{"type": "function", "function": call}] if call else []
    speaker = message.pop("role", None) or message.pop("from", None)
    if not isinstance(speaker, str):
        raise InputError(f'{where} has no `role`. A message reads like {{"role": "user", "content": "…"}}.')
    if "content" not in turn and "value" not in turn and not message.get("tool_calls"):
        raise InputError(f"{where} has no `content`. It has: {', '.join(map(str, turn)):.200}.")
    role, content = _ROLES.get(speaker.strip().lower(), speaker), message.pop("content", message.pop("value", ""))
    if speaker == "function_call":  # ShareGPT's turn is the call itself, or a list of them
        calls = _structure(content, list if str(content).lstrip().startswith("[") else dict, "value", where)
        content, message["tool_calls"] = "", [{"type": "function", "function": call} for call in listed(calls)]
    if calls := _structure(message.pop("tool_calls", None), list, "tool_calls", where):
        message["tool_calls"] = [_call(_structure(call, dict, "tool_calls", where)) for call in calls]
    if not isinstance(content, str) and role != "tool" and not is_text_parts(content):
        raise InputError(f"{where} must hold a string or a list of text parts. Only text is read.")
    if reasoning := next(filter(None, map(message.get, REASONING_FIELDS)), None):
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return {"role": role, "content": content, **message}


def _from_langchain(turn: Any) -> Any:
    """LangChain writes a message as a pair, or with its role in `type` and perhaps all else in `data`."""
    if isinstance(turn, list | tuple) and len(turn) == 2 and str(turn[0]) in _ROLES:
        return {"role": turn[0], "content": turn[1]}
    if isinstance(turn, dict) and not turn.keys() & {"role", "from"} and str(turn.get("type")) in _ROLES:
        message = turn["data"] if isinstance(turn.get("data"), dict) else turn
        return {"role": turn["type"]} | message if "content" in message else turn
    return turn


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """LangChain's, with `args`, in the form that templates know."""
    if not call.keys() >= {"name", "args"}:
        return call
    others = {key: value for key, value in call.items() if key not in ("name", "args")}
    return others | {"type": "function", "function": {"name": call["name"], "arguments": call["args"]}}


def kind_of(value: Any) -> str:
    """For a message, which need not quote the user's text."""
    kinds = {str: "a string", list: "an array", dict: "an object", bool: "true or false", bytes: "bytes"}
    return kinds.get(type(value), "a number" if isinstance(value, int | float) else f"a {type(value).__name__}")


def is_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str) for part in content
    )
