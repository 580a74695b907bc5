import time
from types import SimpleNamespace

import pytest

import precision_lab as pl
from precision_lab.data import endpoint
from precision_lab.data.endpoint import Endpoint
from tests.servers import scripted

ANSWER = {"choices": []}


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(sleep=waits.append, monotonic=time.monotonic))
    monkeypatch.setenv("TEST_KEY", "sk-secret\n")
    return waits


def ask(url, timeout=30, model=None):
    return list(Endpoint(url, model, "TEST_KEY", timeout, retries=2).complete([[5, 6], [7]], 9, seed=3))


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/completions"])
def test_it_asks_for_unshaped_samples_of_the_very_tokens(path):
    with scripted(ANSWER) as (url, requests):
        assert [each["prompt"] for each in ask(url + path, model="mine")] == [[5, 6], [7]]
    wanted = {"path": "/v1/completions", "key": "Bearer sk-secret", "model": "mine", "max_tokens": 9, "prompt": [5, 6]}
    wanted |= {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "logprobs": 1, "return_token_ids": True}
    assert requests[0].items() >= wanted.items()
    assert requests[0]["seed"] != requests[1]["seed"]


def test_a_busy_server_is_waited_for_but_not_for_as_long_as_it_likes(waits):
    with scripted((429, {}, {"Retry-After": 3}), (503, {}, {"Retry-After": 86400}), ANSWER, "die", ANSWER) as (url, _):
        assert len(ask(url)) == 2
    assert waits == [3, 20, 0.5]


@pytest.mark.parametrize(
    ("step", "message", "tries"),
    [
        ("hang", "no whole answer in 0.2 s", 1),
        ("trickle", "no whole answer in 0.2 s", 1),
        ("die", "broke off its answer.*asked 3 times", 3),
        ((429, {"error": {"message": "Slow down"}}, {}), r"answered 429 \(Slow down\).*asked 3 times", 3),
        ((500, {"error": {"message": "Failed to parse"}}, {}), "Failed to parse.*server's log.*asked 3 times", 3),
        ((401, {"error": "Bad key sk-secret"}, {}), r"\(Bad key \[key\]\).*TEST_KEY", 1),
        ((404, {"message": "No such model"}, {}), "No such model.*served_model=", 1),
        ((200, ["a page"], {}), "OpenAI-style API", 1),
    ],
)
def test_faults_are_named_and_tries_bounded(step, message, tries):
    with scripted(step) as (url, requests), pytest.raises(pl.InputError, match=message) as caught:
        ask(url, timeout=0.2 if "whole" in message else 30)
    assert len(requests) <= tries and (tries == 1 or len(requests) == tries)
    assert "sk-secret" not in str(caught.value)


def test_no_other_address_is_asked(monkeypatch):
    with scripted(ANSWER) as (elsewhere, strays), scripted((307, {}, {"Location": elsewhere})) as (url, _):
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, elsewhere)
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(pl.InputError, match="Redirects are not followed"):
            ask(url)
    assert strays == []


def test_a_key_that_no_header_can_hold_is_not_repeated(monkeypatch):
    monkeypatch.setenv("TEST_KEY", "sk-\nsecret")
    with scripted(ANSWER) as (url, _), pytest.raises(pl.InputError, match=r"^TEST_KEY holds a character that no key"):
        ask(url)
