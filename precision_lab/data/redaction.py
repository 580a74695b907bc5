"""Text and addresses with no secret in them.

A secret can be written in more ways than can be listed, so these keep what is plainly harmless, and drop the rest.
"""

import re

HIDDEN = "…"

_PLAIN_WORD = re.compile(r"([A-Za-z][a-z]{1,14})[.,:;!?]?")
_SHARED_LETTERS = 4  # in a row, which make a word a part of the key
_USUAL_SEGMENTS = ("", "api", "openai", "v1", "chat", "completions")


def without_key(text: str, key: str) -> str:
    """The ordinary words of `text`. An escaped or encoded key is no such word.

    >>> without_key("Bad key sk%2Dhunter2 (c2staHVudGVyMg==), so check your hunter.", "sk-hunter2")
    'Bad key … so check your …'
    """
    key = key.lower()
    starts = range(max(len(key) - _SHARED_LETTERS, 0) + 1)
    parts = [key[start : start + _SHARED_LETTERS] for start in starts]
    pieces = re.findall("[a-z]+", key)  # which may be shorter, as in ab-cd-ef

    def is_harmless(word: str) -> bool:
        plain = _PLAIN_WORD.fullmatch(word)
        return bool(plain and plain[1].lower() not in pieces and not any(part in word.lower() for part in parts))

    kept = " ".join(word if is_harmless(word) else HIDDEN for word in text.split())
    return re.sub(f"{HIDDEN}( {HIDDEN})+", HIDDEN, kept)


def without_path(url: str) -> str:
    """`url` with only the usual parts of its path, since some gateways take a key there.

    >>> without_path("https://example.org/hunter2/openai/v1")
    'https://example.org/…/openai/v1'
    """
    scheme, _, host, *segments = url.split("/")
    return "/".join([scheme, "", host, *(each if each in _USUAL_SEGMENTS else HIDDEN for each in segments)])
