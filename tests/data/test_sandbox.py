"""Templates that would run for ever, or fill the memory."""

import sys

import pytest

from precision_lab import InputError
from precision_lab.data import sandbox
from precision_lab.data.chats import Chat
from precision_lab.data.templates import ChatTemplate

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux holds a process to a limit on its memory")


@pytest.mark.parametrize(
    "source",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 99) }}",  # one operation, which Jinja works out as it compiles
    ],
)
def test_a_template_that_runs_on_is_stopped_and_the_next_is_served(source):
    assert sandbox.render(source, {}, seconds=0.1) == sandbox.Fault("time")
    assert sandbox.render("{{ a }}", {"a": "é\n🙂"}, seconds=2) == "é\n🙂"


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "1,000 nested calls"),
        ("{% for i in range(50000) %}{{ 'a' * 1000 }}{% endfor %}", "16,000,000 characters"),
        pytest.param("{{ 'a' * 10 ** 10 }}", "1 GB of memory", marks=on_linux),
        pytest.param("{{ 'a' | center(2000000000) }}", "1 GB of memory", marks=on_linux),
        pytest.param(
            "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(99) }}",
            "2 seconds",
            marks=pytest.mark.heavy,
        ),
    ],
)
def test_a_refusal_states_the_limit(source, limit):
    with pytest.raises(InputError, match=f"passes the limit of {limit} on line 1"):
        ChatTemplate("model", {"default": source}).render(Chat((), where="line 1"), [])


def test_a_format_method_that_is_fetched_by_a_filter_stays_in_the_sandbox():
    """Jinja before 3.1.6 lets this one out."""
    fault = sandbox.render("{{ ('{0.__class__.__name__}' | attr('format'))(1) }}", {}, seconds=2)
    assert fault.kind == "raised" and "unsafe" in fault.said
