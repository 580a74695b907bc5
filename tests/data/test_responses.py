"""The shapes of responses follow the sources of vLLM 0.36 and SGLang 1.0. llama.cpp's also meet a real server."""

import json
from pathlib import Path

import numpy as np
import pytest

import precision_lab as pl
from precision_lab.data.omissions import Omissions
from precision_lab.data.responses import RolloutReader, read_saved
from precision_lab.data.rollouts import NOT_GIVEN
from precision_lab.data.windows import load_tokenizer
from tests.data.conversations import save_tokenizer

TOKENIZER = load_tokenizer(Path(__file__).parents[1] / "fixtures/tokenizer.json", "bytes")
PROMPT, TOKENS, LOGPROBS = TOKENIZER.encode("ab").ids, TOKENIZER.encode("c de").ids, [-1, -0.5, -2.25, -0.125]
PLAIN = {"prompt_token_ids": PROMPT, "token_ids": TOKENS, "logprobs": LOGPROBS}
IDS = {"prompt_token_ids": PROMPT, "token_ids": TOKENS}


def read(row):
    return list(RolloutReader(TOKENIZER, 260, 20).read("here", row))


def completion(spellings="c de", **more):
    return {"choices": [{"logprobs": {"tokens": list(spellings), "token_logprobs": LOGPROBS}, **more}]}


def content(spellings="c de", ids=(None,) * 4, **more):
    entries = [{"id": i, "token": t, "logprob": p} for i, t, p in zip(ids, spellings, LOGPROBS, strict=True)]
    return {"choices": [{"logprobs": {"content": entries}, **more}]}


def llama(spellings="c de", ids=TOKENS, read=2, made=4):
    return content(spellings, ids) | {"prompt": PROMPT, "usage": {"prompt_tokens": read, "completion_tokens": made}}


FORMS = {
    "plain": PLAIN | {"reward": 1},
    "completion with ids": completion(**IDS),
    "tokens as ids": completion([f"token_id:{token}" for token in TOKENS]) | {"prompt": PROMPT},
    "spellings alone": {"request": {"prompt": "ab"}, "response": completion()},
    "batch output": {"custom_id": "1", "response": {"status_code": 200, "body": completion(**IDS)}},
    "vLLM's chat": content(token_ids=TOKENS) | {"prompt_token_ids": PROMPT},
    "SGLang's chat": content("c ?e", prompt_token_ids=PROMPT, response_token_ids=TOKENS),
    "SGLang's older chat": content(prompt_token_ids=PROMPT),
    "llama.cpp": llama(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rollout(form):
    (rollout,) = read(FORMS[form])
    assert json.loads(rollout.to_json()) == PLAIN


@pytest.mark.parametrize("text", ["ab", "<bos>ab"])
def test_the_servers_count_says_whether_a_text_has_its_bos(text, tmp_path):
    tokenizer = save_tokenizer(tmp_path, "gemma", "")
    (rollout,) = RolloutReader(tokenizer, 260, 20).read("here", llama(read=3) | {"prompt": text})
    assert rollout.prompt.tolist() == [tokenizer.token_to_id("<bos>"), *PROMPT]


def test_each_choice_is_a_rollout():
    assert len(read({"choices": completion(**IDS)["choices"] * 3, "usage": {"completion_tokens": 12}})) == 3


def test_files_may_be_lines_an_array_or_a_folder_of_responses(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b"\xef\xbb\xbf" + (json.dumps(PLAIN) + "\r\n\r\n").encode() * 2)
    (tmp_path / "b.json").write_text(json.dumps([PLAIN, PLAIN], indent=2))
    (tmp_path / "c.json").write_text(json.dumps(llama(), indent=2))
    (tmp_path / ".d.jsonl").write_text(json.dumps(PLAIN))
    omissions = Omissions()
    assert [row for _, row in read_saved(str(tmp_path), "utf-8", omissions)] == [PLAIN] * 4 + [llama()]
    assert omissions.account() == {"passed_over_files": [".d.jsonl"]}


def test_a_null_is_a_nan_and_a_placeholder_is_no_log_probability():
    (rollout,) = read(PLAIN | {"logprobs": [-9999.0, None, -3.4028235e38, -np.inf]})
    np.testing.assert_equal(rollout.logprobs, [NOT_GIVEN, np.nan, NOT_GIVEN, np.nan])
    assert json.loads(rollout.to_json())["logprobs"] == [-9999, None, -9999, None]


def test_a_null_past_the_last_token_that_can_be_scored_is_counted_and_stored():
    row = completion(["c", " ", "\ufffd", "\ufffd"]) | {"prompt": "ab"}
    row["choices"][0]["logprobs"]["token_logprobs"] = [-1, -1, None, None]
    (rollout,) = read(row)
    assert rollout.unplaced_nans == read(json.loads(rollout.to_json()))[0].unplaced_nans == 2


@pytest.mark.parametrize(
    "row",
    [
        {"error": {"message": "Out of range float values are not JSON compliant: nan", "code": 400}},
        {"custom_id": "1", "response": {"status_code": 500, "body": "Internal Server Error"}},
    ],
)
def test_a_saved_refusal_to_write_nan_is_one(row):
    assert [(len(each.tokens), each.unplaced_nans) for each in read(row)] == [(0, 1)]


def test_a_rollout_ends_before_a_token_that_the_server_left_out():
    first, second = TOKENIZER.encode("é").ids
    merged = llama("c ée", [*TOKENS[:2], second, TOKENS[3]], made=5)
    assert [(each.tokens.tolist(), each.cut_tokens) for each in read(merged)] == [(TOKENS[:2], 3)]
    assert read(merged | {"usage": None})[0].tokens.tolist() == TOKENS[:2]
    assert read(completion(["c", " ", "\ufffd", "\ufffd"]) | {"prompt": "ab"})[0].tokens.tolist() == TOKENS[:2]
    assert read(completion("c " + "é".encode().decode("latin-1")) | {"prompt": "ab"})[0].tokens.tolist() == TOKENS[:2]
    whole = completion(["c", " ", "", "é"], prompt_token_ids=PROMPT, token_ids=[*TOKENS[:2], first, second])
    assert len(read(whole)[0].tokens) == 4


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PLAIN | {"logprobs": np.exp(LOGPROBS).tolist()}, "not probabilities"),
        (PLAIN | {"logprobs": LOGPROBS[1:]}, "4 new tokens and 3 log-probabilities"),
        (PLAIN | {"token_ids": [1, 2, 3, 2**40]}, "another tokenizer"),
        (PLAIN | {"token_ids": [1, 2, 3, -100]}, "token_ids.3"),
        (PLAIN | {"token_ids": [1, 2, 3, True]}, "token_ids.3"),
        (PLAIN | {"prompt_token_ids": []}, "empty prompt"),
        (PLAIN | {"prompt_token_ids": [1] * 17}, "21 tokens, and the model 20 positions"),
        (IDS, "logprobs: A value is required"),
        ({"text": "a"}, "neither a row.*It has: text"),
        (completion(), "does not say what its prompt was"),
        (
            completion(["c", "secret", "d", "e"]) | {"prompt": "ab"},
            "0 of the model's tokens are spelt as that of step 1",
        ),
        ({"choices": [{"logprobs": None}]}, "has no log-probabilities"),
        ({"choices": [{"logprobs": {"content": [{"id": 1, "prob": 0.5}]}}]}, "post_sampling_probs"),
        (llama(["secret"] * 4), "spell 4 tokens differently, first at step 0"),
        ({"choices": "secret"}, "choices: Input should be a valid list"),
        ({"choices": [{"logprobs": {"content": [{"id": 1}]}}]}, "has no log-probabilities"),
        ({"error": "Out of memory"}, "neither a row"),
        (llama(read=3), "read 3 tokens of a prompt that has 2, so it added a BOS"),
        (llama(made=2), "echo"),
    ],
)
def test_refusals(row, message):
    with pytest.raises(pl.InputError, match=f"^here.*{message}") as caught:
        read(row)
    assert "secret" not in str(caught.value)
