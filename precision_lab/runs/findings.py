"""A finding is a sentence or a few. Lines below it that are indented by four spaces are code, such as a command."""

import html
import textwrap
from collections.abc import Iterable

from precision_lab.errors import plain

_INDENT = " " * 4


def with_code(sentence: str, code: str) -> str:
    return f"{sentence}\n{textwrap.indent(code, _INDENT, lambda line: True)}"


def split_code(finding: str) -> tuple[str, str]:
    sentence, _, code = finding.partition(f"\n{_INDENT}")
    return sentence, code.replace(f"\n{_INDENT}", "\n")


def as_html(findings: Iterable[str]) -> str:
    """For a notebook, which would read what stands between dollar signs as mathematics."""
    parts = [[html.escape(plain(part)) for part in split_code(finding)] for finding in findings]
    shown = "".join(f"<p>{sentence}</p>" + f"<pre>{code}</pre>" * bool(code) for sentence, code in parts)
    return f'<div class="tex2jax_ignore mathjax_ignore">{shown}</div>'
