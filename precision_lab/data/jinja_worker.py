"""The program that renders chat templates, in Jinja's sandbox and with what Transformers gives them.

`sandbox.py` starts it as a script, so it imports nothing of the package. It reads pickled requests, and answers each
with a line of JSON: `{"text": …}`, or `{"fault": …, "said": …}`.
"""

import contextlib
import functools
import json
import pickle
import signal
import sys
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_BYTES = 10**9
MOST_CHARACTERS = 16_000_000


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


def _answer(source: str, variables: dict[str, Any]) -> dict[str, str]:
    try:
        pieces, length = [], 0
        for piece in _compiled(source).generate(variables):
            if (length := length + len(piece)) > MOST_CHARACTERS:
                return {"fault": "length"}
            pieces.append(piece)
        return {"text": "".join(pieces)}
    except jinja2.TemplateSyntaxError as error:
        return {"fault": "syntax", "said": f"line {error.lineno}: {error.message}"}
    except MemoryError:
        return {"fault": "memory"}
    except RecursionError:
        return {"fault": "depth", "said": f"{sys.getrecursionlimit():,}"}
    except Exception as error:  # a template is a program, and may raise anything
        return {"fault": "raised", "said": " ".join(str(error)[:300].split()).rstrip(".") or type(error).__name__}


def _serve() -> None:
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError):  # a lower limit is in force already, or macOS takes none
            resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    with contextlib.suppress(EOFError):
        while True:
            source, variables, seconds = pickle.load(sys.stdin.buffer)
            if sys.platform != "win32":
                # The signal has no handler, so it ends the process even in the middle of one long operation.
                signal.setitimer(signal.ITIMER_PROF, seconds)
            print(json.dumps(_answer(source, variables)), flush=True)


if __name__ == "__main__":
    _serve()
