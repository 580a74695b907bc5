"""A client for a server's `/v1/completions`. It talks to the one address that it is given, and never for long."""

import contextlib
import json
import logging
import os
import random
import ssl
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from precision_lab.errors import InputError

log = logging.getLogger(__name__)

# Servers have defaults of their own, and some take the model's. Each passes over the names that it does not know.
_UNSHAPED = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "repeat_penalty": 1.0,
}
_BUSY = (429, 502, 503, 504)
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 20.0  # in seconds
_MOST_BYTES = 2**27


class _Passing(InputError):
    """A fault that a later try may not meet."""

    wait = 0.0


class _FailedSample(_Passing):
    """Another seed may not meet it: llama.cpp answers 500 when it has sampled bytes that are not UTF-8."""


@dataclass(frozen=True)
class Endpoint:
    base: str
    model: str | None
    key_variable: str  # of the environment
    timeout: float  # in seconds, for a whole answer
    retries: int

    @property
    def url(self) -> str:
        return self.base.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1/completions"

    def complete(self, prompts: Sequence[Sequence[int]], new_tokens: int, seed: int) -> Iterator[dict[str, Any]]:
        """For each prompt in turn, the server's response with that `prompt` added."""
        key = os.environ.get(self.key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{self.key_variable} holds a character that no key has. Set it again.")
        settings: dict[str, Any] = {**_UNSHAPED, "max_tokens": new_tokens, "logprobs": 1, "return_token_ids": True}
        settings |= {"model": self.model} if self.model else {}
        with httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=self.timeout,
            follow_redirects=False,
            trust_env=False,  # a proxy would be sent the key
            verify=ssl.create_default_context(),
        ) as client:
            for number, prompt in enumerate(prompts):
                request = settings | {"prompt": prompt, "seed": (seed * len(prompts) + number) % 2**31}
                yield self._persist(client, request, key) | {"prompt": prompt}

    def _persist(self, client: httpx.Client, request: dict[str, Any], key: str) -> dict[str, Any]:
        tries = 0
        while True:
            try:
                return self._ask(client, request, key)
            except _Passing as fault:
                if (tries := tries + 1) > self.retries:
                    raise InputError(f"{fault} It was asked {tries} time{'s' * (tries > 1)}: see retries=.") from None
                if isinstance(fault, _FailedSample):
                    log.warning("warning: %s It is asked for another sample.", fault)
                    request = request | {"seed": random.Random(request["seed"]).getrandbits(31)}
                else:
                    time.sleep(min(max(fault.wait, _FIRST_WAIT * 2 ** (tries - 1)), _LONGEST_WAIT))

    def _ask(self, client: httpx.Client, request: dict[str, Any], key: str) -> dict[str, Any]:
        def quoted(words: object) -> str:
            """Servers repeat a key that they refuse."""
            return " ".join((str(words).replace(key, "[key]") if key else str(words)).split())[:200]

        try:
            response, body = self._exchange(client, request)
        except httpx.TimeoutException:
            raise InputError(
                f"{self.url} gave no whole answer in {self.timeout:g} s. If it is only slow, raise timeout=."
            ) from None
        except httpx.ConnectError as error:
            raise _Passing(f"{self.url} cannot be reached ({quoted(error)}). Check that the server is up.") from None
        except httpx.HTTPError as error:
            raise _Passing(f"{self.url} broke off its answer ({quoted(error)}). See the server's log.") from None

        said = body.decode(errors="replace")
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(answer := json.loads(said), dict):
                if response.is_success and "choices" in answer:
                    return answer
                reason = answer.get("error", answer)
                said = reason.get("message", reason) if isinstance(reason, dict) else reason
        answered = f"{self.url} answered {response.status_code}" + f" ({quoted(said)})" * bool(said)
        if response.status_code in _BUSY:
            fault = _Passing(f"{answered}. Try when it is less busy.")
            with contextlib.suppress(ValueError):  # it may be a date
                fault.wait = int(response.headers.get("Retry-After", 0))
            raise fault
        kind = _FailedSample if response.status_code == httpx.codes.INTERNAL_SERVER_ERROR else InputError
        raise kind(f"{answered}. {_way_out(response, self.key_variable)}")

    def _exchange(self, client: httpx.Client, request: dict[str, Any]) -> tuple[httpx.Response, bytearray]:
        """httpx's own timeout is for each read, so a server that trickles would never meet it."""
        deadline, body = time.monotonic() + self.timeout, bytearray()
        with client.stream("POST", self.url, json=request) as response:
            for part in response.iter_bytes():
                body += part
                if time.monotonic() > deadline or len(body) > _MOST_BYTES:
                    raise httpx.ReadTimeout("")
        return response, body


def _way_out(response: httpx.Response, key_variable: str) -> str:
    if response.is_redirect:
        return "Redirects are not followed. Give endpoint= the server's own address."
    if response.status_code in (401, 403):
        return f"Put its key in the environment variable {key_variable}."
    if response.is_server_error:
        return "See the server's log."
    return "Check that endpoint= is the base of an OpenAI-style API, and name its model with served_model=."
