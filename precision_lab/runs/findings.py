"""What a run says. Each finding has a kind, which decides where it is shown."""

import enum
import html
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any, Self

from precision_lab.errors import plain


class Kind(enum.StrEnum):
    """In the order in which a run lists them. The report, the JSON and the Markdown hold all kinds."""

    ANSWER = "answer"  # a terminal prints as many as it has room for
    CAUTION = "caution"  # what qualifies the answer, such as a doubt or a dropped row; a terminal prints every one
    DETAIL = "detail"
    NEXT = "next"  # a terminal prints the first
    NOTE = "note"  # method


class Finding(str):
    """A sentence or a few, perhaps with code. As a string it is both, with the code indented below.

    That string holds none of the user's text, so whatever is made from it is safe to pass on.
    """

    sentence: str
    code: str
    row: str | None  # the regime or candidate that it speaks of
    quoted: str | None  # the sentence in a form that quotes the user's text
    kind: Kind

    def __new__(
        cls, sentence: str, code: str = "", *, row: str | None = None, quoted: str | None = None, kind: str = "answer"
    ) -> Self:
        indented = textwrap.indent(code, " " * 4, lambda line: True)
        finding = super().__new__(cls, f"{sentence}\n{indented}" if code else sentence)
        finding.sentence, finding.code, finding.row, finding.quoted = str(sentence), code, row, quoted
        finding.kind = Kind(kind)
        return finding

    @classmethod
    def of(cls, text: str, kind: Kind) -> Self:
        """`text` is a plain sentence, or a finding whose other fields are kept."""
        if isinstance(text, Finding):
            return cls(text.sentence, text.code, row=text.row, quoted=text.quoted, kind=kind)
        return cls(text, kind=kind)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """It quotes the user's text if that form was stored."""
        sentence = stored.get("quoted") or stored["sentence"]
        return cls(sentence, stored.get("code", ""), row=stored.get("row"), kind=stored["kind"])

    def to_dict(self, *, quote: bool) -> dict[str, str]:
        optional = {"code": self.code, "row": self.row, "quoted": self.quoted if quote else None}
        given = {name: value for name, value in optional.items() if value}
        return {"kind": self.kind.value, "sentence": self.sentence, **given}


def with_code(sentence: str, code: str) -> Finding:
    return Finding(sentence, code)


def as_html(findings: Iterable[Finding]) -> str:
    """For a notebook, which would read what stands between dollar signs as mathematics."""
    shown = ""
    for finding in findings:
        shown += f"<p>{html.escape(plain(finding.sentence))}</p>"
        if finding.code:
            shown += f"<pre>{html.escape(plain(finding.code))}</pre>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{shown}</div>'
