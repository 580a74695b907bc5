"""What reading costs at its worst: templates that never end, texts of 50 MB, and conversations of many turns.

Each of the first two kinds is a whole run of `kl_vs_fp32`. Its peak is that of the larger of its two processes.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from timing import whole_process

from precision_lab.data.chat_windows import ChatReader
from precision_lab.data.chats import Chat
from precision_lab.data.templates import ChatTemplate
from precision_lab.data.texts import Document
from precision_lab.data.windows import load_tokenizer

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
SIZE, LINE = 50_000_000, "The tide came in over the flats at 4:15, and the boats began to lift. "
PLAIN = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
TEMPLATES = {
    "nested ranges": "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
    "endless recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "branching recursion": "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(99) }}",
    "a tower of powers": "{{ 9 ** (9 ** 99) }}",
    "a string times 10^10": "{{ 'a' * 10 ** 10 }}",
    "a doubling string": "{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    "50 MB at once": "{{ 'a ' * 25000000 }}",
    "50 MB in a loop": "{% for i in range(50000) %}{{ 'a ' * 500 }}{% endfor %}",
}
RUN = """
import sys, precision_lab as pl
try:
    pl.run("kl_vs_fp32", regimes="fp32", **dict(word.split("=") for word in sys.argv[1:]))
except pl.InputError as error:
    print("Refused:", error)
"""


def filled(unit: str) -> str:
    return unit * (SIZE // len(unit))


def chat(said: str, exchanges: int = 1) -> list[dict[str, str]]:
    return [{"role": role, "content": f"{said}{i}"} for i in range(exchanges) for role in ("user", "assistant")]


TEXTS: dict[str, Callable[[], str]] = {
    "one_line.txt": lambda: filled(LINE),
    "one_word.txt": lambda: filled("a"),
    "many_lines.txt": lambda: filled(LINE + "\n"),
    "one_row.jsonl": lambda: json.dumps({"text": filled(LINE)}),
    "many_rows.jsonl": lambda: filled(json.dumps({"text": LINE}) + "\n"),
    "many_rows.csv": lambda: "text\n" + filled(f'"{LINE}"\n'),
    "one_chat.jsonl": lambda: json.dumps({"messages": chat(filled(LINE)[: SIZE // 2])}),
    "many_chats.jsonl": lambda: filled(json.dumps({"messages": chat(LINE)}) + "\n"),
}


def whole_runs(scratch: Path) -> None:
    model = Path(shutil.copytree(FIXTURES / "llama", scratch / "model"))
    shutil.copy(FIXTURES / "tokenizer.json", model)

    def run(label: str, template: str, name: str, content: str, *keys: str) -> None:
        (model / "chat_template.jinja").write_text(template)
        (text := scratch / name).write_text(content)
        command = [sys.executable, "-c", RUN, f"model={model}", f"text={text}", f"out={scratch / 'runs'}", *keys]
        print("   ", whole_process(label, command).output.replace(f"{scratch}/", "").strip() or "It ran.")
        text.unlink()

    short = json.dumps({"messages": chat("Hello")})
    run("a short conversation", PLAIN, "short.jsonl", short)
    for label, template in TEMPLATES.items():
        run(label, template + PLAIN, "short.jsonl", short)
    for name, content in TEXTS.items():
        run(name, PLAIN, name, content())
    run("one_line.txt with max_tokens", PLAIN, "one_line.txt", filled(LINE), "max_tokens=1024")


def many_turns() -> None:
    """The templates' generation tags would give the turns away, so they are taken out."""
    tokenizer = load_tokenizer(FIXTURES / "tokenizer.json", "bytes")

    def seconds(template: ChatTemplate, turns: int) -> float:
        reader = ChatReader("model", lambda: template, tokenizer, 2**20)
        start = time.perf_counter()
        list(reader.read([Document("", chat=Chat(tuple(chat(LINE, turns // 2))))], prompts=False))
        return time.perf_counter() - start

    for path in sorted(FIXTURES.glob("chat_templates/*")):
        source = path.read_text().replace("endgeneration -%}", "endif -%}").replace("generation -%}", "if true -%}")
        template = ChatTemplate("model", {"default": source}, {"bos_token": "<s>", "eos_token": "</s>"})
        few, many = (min(seconds(template, turns) for _ in range(3)) for turns in (200, 2000))
        print(
            f"{path.stem}: 200 turns take {few:.2f} s, and 2,000 take {many:.2f} s, or {many / few:.1f} times as long"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["runs", "turns"])
    only = parser.parse_args().only
    if only != "runs":
        many_turns()
    if only != "turns":
        with tempfile.TemporaryDirectory() as scratch:
            whole_runs(Path(scratch))


if __name__ == "__main__":
    main()
