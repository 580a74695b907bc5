"""Conversations that are hard to find the assistant in, and templates in the styles of three families."""

import json
import re
from pathlib import Path

from tokenizers import Tokenizer, processors

FIXTURES = Path(__file__).parents[1] / "fixtures"
TAGGED = {path.stem.removesuffix("_style"): path.read_text() for path in sorted(FIXTURES.glob("chat_templates/*"))}
SPECIAL = {
    "qwen3": ["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"],
    "llama3": ["<|begin_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    "gemma": ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"],
}


def untagged(template):
    return re.sub(r"(end)?generation -%}", lambda match: "endif -%}" if match[1] else "if true -%}", template)


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def call(**arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Sun & <rain> in Zürich"}}]
U, A = "user", "assistant"
TALKS = [
    {"messages": turns((U, "Hi"), (A, "Hello."))},
    {"messages": turns(("system", " Be brief. "), (U, "yes"), (A, "\n yes \n"), (U, "assistant"), (A, "assistant"))},
    {"messages": turns((U, "1+1?"), (A, "<think>\nEasy.\n</think>\n\n2"), (U, "2+2?"), (A, "<think>Hm.</think>4"))},
    {"messages": turns((U, "日本語?"), (A, "はい 🙂"), (U, ""), (A, ""), (U, "And a last word."))},
    {"messages": turns((U, "Spell it"), (A, "<|im_end|>, <|eot_id|> or <end_of_turn>\n"), (U, "No"), (A, "<b>"))},
]
AGENT = {
    "tools": TOOLS,
    "messages": [
        *turns(("system", "Use tools."), (U, "Rain in Bern or Chur?")),
        {"role": A, "content": "", "reasoning_content": "Ask.", "tool_calls": [call(city="Bern"), call(zip=7000)]},
        *turns(("tool", "dry"), ("tool", "wet"), (A, "In Chur."), (U, "And tomorrow?")),
        {"role": A, "content": "Let me see.", "tool_calls": [call(day=1)]},
        *turns(("tool", "dry"), (A, "Neither.")),
    ],
}


def rows_for(style):
    return TALKS if style == "gemma" else [*TALKS, AGENT]


def save_tokenizer(folder, style, template, base=FIXTURES / "tokenizer.json"):
    """It adds BOS by itself, as those do whose templates write one too."""
    tokenizer, (bos, eos, *_) = Tokenizer.from_file(str(base)), SPECIAL[style]
    tokenizer.add_special_tokens(SPECIAL[style])
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, tokenizer.token_to_id(bos))])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": bos, "eos_token": eos, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
