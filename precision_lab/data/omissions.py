"""What the user gave and the model did not read or score, in words.

Readers count each kind under its name, a manifest's text keeps those that occur, and these sentences are made from
that. None quotes the text.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_SENTENCES = {
    "passed_over_files": "these files or folders were passed over as no data, or as read already: {}.",
    "title_lines": "lines above a table's header were taken for a title: {}.",
    "unread_columns": "these columns were not read: {}. text_field= names the one to score.",
    "unanswered_rows": "rows with no text or assistant's turn to score were skipped: {}.",
    "unasked_rows": "conversations with nothing for the assistant to answer were skipped: {}.",
    "cut_texts": "texts of which only the first seq_len tokens serve as a prompt: {}.",
    "cut_chats": "{} of {chats:,} conversations run past {chat_limit:,} tokens, and what the assistant says beyond "
    "that is not scored. The longest has {longest_chat:,}.",
    "unanswered_chats": "the chat template marks no token as the assistant's in some conversations: {}.",
    "rows_without_system": "for want of a chat template, rows were read without their `system` and `tools`: {}.",
    "stranger_turns": "turns of an unknown role went to the chat template as they are, and are not scored: {}.",
    "unwritten_turns": "the chat template leaves out what is said in some turns: {}.",
    "unwritten_calls": "the chat template leaves out tool calls: {}.",
    "unwritten_reasoning": "the chat template leaves out the reasoning of some turns: {}.",
    "unwritten_tools": "the chat template leaves out the `tools` of some conversations: {}.",
}
_NAMES_SHOWN = 8


@dataclass
class Omissions:
    """It fills as a text is read."""

    counts: Counter[str] = field(default_factory=Counter)
    passed_over_files: list[str] = field(default_factory=list)
    unread_columns: set[str] = field(default_factory=set)

    def account(self) -> dict[str, Any]:
        """For the manifest."""
        names = {"passed_over_files": self.passed_over_files, "unread_columns": sorted(self.unread_columns)}
        return {kind: found for kind, found in {**self.counts, **names}.items() if found}


def describe_omissions(text: Mapping[str, Any]) -> list[str]:
    """Of a manifest's text."""
    return [
        f"In {text['name']}, {sentence.format(_spell(text[kind]), **text)}"
        for kind, sentence in _SENTENCES.items()
        if text.get(kind)
    ]


def _spell(found: int | list[str]) -> str:
    if isinstance(found, int):
        return f"{found:,}"
    shown, others = ", ".join(found[:_NAMES_SHOWN]), len(found) - _NAMES_SHOWN
    return f"{shown} and {others:,} more" if others > 0 else shown
