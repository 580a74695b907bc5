from pathlib import Path

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st
from tokenizers import processors

from precision_lab import InputError
from precision_lab.data.prompts import cut_prompts
from precision_lab.data.texts import Document, read_documents
from precision_lab.data.windows import Window, cut_windows, load_tokenizer, make_batches

TOKENIZER = Path(__file__).parents[1] / "fixtures" / "tokenizer.json"
LINES = '{"text": "café\u2028au lait"}\n{"prompt": "Q: ", "text": "A"}\n'
DOCUMENTS = [Document("café\u2028au lait"), Document("A", "Q: ")]


def spell(windows, tokenizer):
    return [tokenizer.decode(window.tokens.tolist(), skip_special_tokens=False) for window in windows]


@pytest.fixture
def tokenizer():
    tokenizer = load_tokenizer(TOKENIZER, "fixture")
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


@pytest.mark.parametrize(
    "save", [str, "\ufeff{}".format, lambda s: s.replace("\n", "\r\n"), "{}\n\n".format, str.rstrip]
)
def test_files_as_people_save_them(save, tmp_path):
    (tmp_path / "a.JSONL").write_bytes(save(LINES).encode())
    (tmp_path / "b é.txt").write_bytes(save("one\ntwo\n").encode())
    (tmp_path / ".DS_Store").write_bytes(b"\0\xff")
    assert list(read_documents(str(tmp_path))) == [*DOCUMENTS, Document("one\ntwo")]


def test_parquet(tmp_path):
    pd.DataFrame({"Text": [d.text for d in DOCUMENTS], "prompt": [None, "Q: "]}).to_parquet(tmp_path / "a.parquet")
    assert list(read_documents(str(tmp_path / "a.parquet"))) == DOCUMENTS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_asked_for_and_then_read(encoding, tmp_path):
    (tmp_path / "a.txt").write_text("café au lait", encoding)
    with pytest.raises(InputError, match="encoding="):
        list(read_documents(str(tmp_path)))
    assert list(read_documents(str(tmp_path), encoding)) == [Document("café au lait")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ('{"text": "a"}\n\n{"body": "b"}', "line 3 has no `text` field. It has: body"),
        ('{"text": 5}', "line 1: `text` must be a string, not a number"),
        ("{text}", "line 1 is not valid JSON"),
    ],
)
def test_a_wrong_row_is_reported_with_its_line(content, message, tmp_path):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        list(read_documents(str(tmp_path / "a.jsonl")))


def test_windows_keep_a_short_end_and_stay_within_documents(tokenizer):
    documents = [Document("abcdefghi"), Document("jklmn")]
    assert spell(cut_windows(documents, tokenizer, 4), tokenizer) == ["abcd", "efgh", "i", "jklm", "n"]
    assert spell(cut_windows(documents, tokenizer, 4, max_tokens=11), tokenizer) == ["abcd", "efgh", "i", "jk"]


def test_each_window_starts_with_bos_only_where_encoding_adds_one(tokenizer):
    assert spell(cut_windows([Document("<s>abcde")], tokenizer, 4), tokenizer) == ["<s>abc", "de"]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    assert spell(cut_windows([Document("abcde")], tokenizer, 4), tokenizer) == ["<s>abc", "<s>de"]


def test_a_prompt_is_read_and_only_the_text_is_predicted(tokenizer):
    (window,) = cut_windows([Document("yes", prompt="Q: ")], tokenizer, 16)
    assert spell([window], tokenizer) == ["Q: yes"]
    assert tokenizer.decode(window.targets[:-1].tolist()) == "yes"
    with pytest.raises(InputError, match="Raise seq_len"):
        cut_windows([Document("yes", prompt="Q: ")], tokenizer, 3)


def test_a_tokenizers_saved_truncation_is_ignored(tokenizer, tmp_path):
    tokenizer.enable_truncation(3)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert len(load_tokenizer(tmp_path / "tokenizer.json", "m").encode("abcdef")) == 6


@hypothesis.settings(derandomize=True, max_examples=40, deadline=None, database=None)
@hypothesis.given(st.lists(st.integers(1, 600), min_size=1, max_size=12))
def test_batches_score_each_token_once_and_pad_with_first_tokens(lengths):
    windows = [Window(0, 1000 * i + np.arange(n, dtype=np.int32)) for i, n in enumerate(lengths)]
    batches = make_batches(windows)
    scored = np.concatenate([batch.tokens[batch.is_scored] for batch in batches])
    assert sorted(scored) == np.concatenate([window.tokens for window in windows]).tolist()
    assert all((batch.tokens - batch.positions == batch.tokens[:, :1]).all() for batch in batches)


def test_an_encoder_reads_the_prompt_or_else_the_first_half(tokenizer):
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 257)])
    documents = [Document("abcdefghijklm"), Document("vwxyz", prompt="Q")]
    windows = cut_windows(documents, tokenizer, 6, start_token=256)
    sources = spell([Window(0, window.source) for window in windows], tokenizer)
    assert sources == ["abc</s>", "ghi</s>", "m</s>", "Q</s>", "Q</s>"]
    assert spell(windows, tokenizer) == ["<s>def", "<s>jkl", "<s></s>", "<s>vwxy", "<s>z</s>"]
    assert all(window.first_scored == 0 for window in windows)
    assert sum(len(window.text) for window in cut_windows(documents, tokenizer, 6, 17, start_token=256)) == 17 + 3


@pytest.mark.parametrize("cut", [cut_windows, cut_prompts])
@pytest.mark.parametrize("max_tokens", [None, 7])
def test_an_encoders_input_is_closed_once_whatever_the_tokenizers_file_says(cut, max_tokens, tokenizer, tmp_path):
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path / "tokenizer.json", "t5", for_encoder=True)
    documents = [Document("abcdef"), Document("abcdefghij"), Document("a"), Document("b", prompt="Q")]
    for window in cut(documents, tokenizer, 6, max_tokens, 256):
        assert window.source.tolist().index(257) == len(window.source) - 1
