"""What a chat template leaves out of a conversation. The model never reads it, here or when it is served."""

import re
from collections import Counter
from dataclasses import replace

from precision_lab.data.chats import REASONING_FIELDS, Chat, Message, is_text_parts
from precision_lab.data.templates import MARK, ChatTemplate, Rejected, with_marked_calls


def count_unwritten(template: ChatTemplate, chat: Chat) -> Counter[str]:
    """By the names in `omissions.py`. Each thing gets a numbered mark, which is then looked for."""
    kinds: list[str] = []

    def mark(kind: str) -> str:
        kinds.append(kind)
        return f"{MARK}{len(kinds) - 1}{MARK}"

    def marked(message: Message) -> Message:
        message, content = with_marked_calls(message, lambda: mark("unwritten_calls")), message["content"]
        if message.get("reasoning_content"):
            thought = mark("unwritten_reasoning")
            message = message | {name: thought for name in REASONING_FIELDS if name in message}
        if isinstance(content, str):
            thought, end, answer = (
                content.rpartition("</think>") if message["role"] == "assistant" else ("", "", content)
            )
            if thought.replace("<think>", "").strip():
                thought += mark("unwritten_reasoning")
            content = thought + end + (mark("unwritten_turns") if answer.strip() else answer)
        elif content and is_text_parts(content):
            content = [content[0] | {"text": mark("unwritten_turns")}]
        return message | {"content": content}

    messages = list(map(marked, chat.messages))
    try:
        text = template.render(chat, messages)
    except Rejected:  # it looks at what is said, and so does not drop it unseen
        return Counter()
    written = set(map(int, re.findall(rf"{MARK}(\d+){MARK}", text)))
    counts = Counter(kind for number, kind in enumerate(kinds) if number not in written)
    if "tools" in chat.variables and _ignores_tools(template, chat, messages, text):
        counts["unwritten_tools"] = 1
    return counts


def _ignores_tools(template: ChatTemplate, chat: Chat, messages: list[Message], text: str) -> bool:
    variables = {name: value for name, value in chat.variables.items() if name != "tools"}
    try:
        return template.render(replace(chat, variables=variables), messages) == text
    except Rejected:
        return False
