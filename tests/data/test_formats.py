"""The same texts, written by the tools that people use. And files that hold no texts, or might be read two ways."""

import bz2
import csv
import gzip
import io
import json
import zipfile

import pandas as pd
import pytest

import precision_lab as pl
from precision_lab.data.texts import Document, open_text, read_documents

TEXTS = [
    '"Café," she said; twice.',
    "one\n\ntwo\tthree",
    "007",
    "NA",
    "null",
    " =1+1 \\n | #",
    "text",
    "long " * 30_000 + ".",
]
FRAME = pd.DataFrame({"id": range(len(TEXTS) + 2), "Text": [*TEXTS[:2], None, " ", *TEXTS[2:]]})
ROWS = json.loads(FRAME.to_json(orient="records"))

WRITERS = {
    "a.csv": lambda path: FRAME.to_csv(path),
    "excel.CSV": lambda path: FRAME.to_csv(path, sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"),
    "quoted.csv": lambda path: FRAME.to_csv(path, index=False, quoting=csv.QUOTE_ALL),
    "one_column.csv": lambda path: FRAME[["Text"]].to_csv(path, index=False),
    "one_column.tsv": lambda path: FRAME[["Text"]].to_csv(path, index=False, sep="\t"),
    "titled.csv": lambda path: path.write_text("sep=;\nTexts, of 2024\n\n" + FRAME.to_csv(sep=";"), "utf-8"),
    "joined.csv": lambda path: path.write_text(FRAME[:3].to_csv() + FRAME[3:].to_csv(), "utf-8"),
    "notepad.csv.txt": lambda path: FRAME.to_csv(path),
    "a.tsv": lambda path: FRAME.to_csv(path, sep="\t"),
    "a.tsv.gz": lambda path: FRAME.to_csv(path, sep="\t"),
    "a.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "columns.json": lambda path: FRAME.to_json(path),
    "wrapped.json": lambda path: FRAME.to_json(path, orient="table"),
    "strings.json": lambda path: FRAME.Text.to_json(path, orient="values"),
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "array.jsonl": lambda path: path.write_text(json.dumps(ROWS)),
    "nan.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, FRAME.to_dict("records")))),
    "a.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "unpacked.json.gz": lambda path: path.write_text(json.dumps(ROWS)),
    "a.parquet": lambda path: FRAME.to_parquet(path),
    "a.parquet.gz": lambda path: path.write_bytes(gzip.compress(FRAME.to_parquet())),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_texts(name, tmp_path):
    WRITERS[name](tmp_path / name)
    text = open_text(str(tmp_path / name))
    assert (list(text.documents), text.skipped_rows) == (list(map(Document, TEXTS)), 2)
    assert csv.field_size_limit() == 131_072


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "text\nyes, and; no\n", ["yes, and; no"]),
        ("a.csv", 'id, text\n1, "a, b"\n,\n', ["a, b"]),
        ("a.tsv", 'id\ttext\n1\t"Hi," he said\n2\t"No"\n', ['"Hi," he said', '"No"']),
        ("a.jsonl", '{"text": "a", "Text": "b"}\nnull\n{}\n\ufeff{"TEXT": "c"}', ["a", "c"]),
        ("a.json", '{"text": "a"}', ["a"]),
        ("a.json", '{"data": ["a", "b"]}', ["a", "b"]),
        ("a.json", '{"text": "About", "data": [{"text": "a"}]}', ["a"]),
        ("a.txt", '["Quoted"] words', ['["Quoted"] words']),
        ("a.txt", "Text, as we know it, is old.\n", ["Text, as we know it, is old."]),
        ("a.txt", "Text\n\tA title stood above.", ["Text\n\tA title stood above."]),
        ("README.md", "asked for by name", ["asked for by name"]),
    ],
)
def test_files_as_people_type_them(name, content, texts, tmp_path):
    (tmp_path / name).write_text(content, "utf-8")
    assert [document.text for document in read_documents(str(tmp_path / name))] == texts


def test_a_datasets_folder_gives_its_data_alone(tmp_path):
    left_behind = ["Desktop.ini", "Thumbs.db", "__MACOSX/a", "~$a.docx"]
    for name in ["README.md", "README_zh-CN.md", "LICENSE-APACHE", "MD5SUMS", "dataset_info.json", *left_behind]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("no data")
    (tmp_path / "readme_examples.txt.gz").write_bytes(gzip.compress(b"data\r\nhere"))
    assert list(read_documents(str(tmp_path))) == [Document("data\nhere")]


def test_a_plain_file_beside_rows_is_named(tmp_path, caplog):
    (tmp_path / "train.jsonl").write_text('{"text": "a"}')
    (tmp_path / "prepare.py").write_text("import json")
    assert len(list(read_documents(str(tmp_path)))) == 2 and "read as texts: prepare.py" in caplog.text


def test_a_mistyped_field_is_refused_among_prompts_too(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,question\nQ: ,why\n")
    with pytest.raises(pl.InputError, match="no `questoin` field"):
        open_text(str(tmp_path / "a.csv"), field="questoin", prompts=True)


def test_prompts_alone_are_for_continuing(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,text\nQ: ,\nR: ,yes\n")
    (tmp_path / "b.jsonl").write_text('{"prompt": "S: "}')
    assert [document.prompt for document in open_text(str(tmp_path), prompts=True).documents] == ["Q: ", "R: ", "S: "]
    assert list(read_documents(str(tmp_path / "a.csv"))) == [Document("yes", "R: ")]
    assert list(read_documents(str(tmp_path / "b.jsonl"), field="Prompt")) == [Document("S:")]


@pytest.mark.parametrize(
    "prose", ["Chapter 1\tConversation\nIt was.", "Messages\t3\nPreface\t5", "Completion,\nat last"]
)
def test_prose_that_opens_with_the_name_of_a_chats_column_is_prose(prose, tmp_path):
    (tmp_path / "a.txt").write_text(prose)
    assert list(read_documents(str(tmp_path / "a.txt"))) == [Document(prose)]


def test_the_hash_of_a_long_corpus_does_not_move_with_max_tokens(tmp_path):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "{"a" * 2**20}"}}\n' * 20)
    assert len({open_text(str(tmp_path / "a.jsonl"), max_tokens=n).content_sha256 for n in (1, 2**17, None)}) == 1


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "<w:t>words</w:t>")
    return content.getvalue()


CHAT = [{"role": "user", "content": "Hi"}]
REFUSED = [
    ("a.docx", zipped(), "", "is a Word document. Save it as plain text"),
    ("a.xlsx", zipped(), "encoding=cp1252", "is a spreadsheet. Save it as CSV"),
    ("a.csv", zipped(), "", "is a ZIP archive or an office file"),
    ("a.pdf", b"%PDF-1.4\n1 0 obj", "", "is a PDF document"),
    ("a.txt", rb"{\rtf1 words}", "", "is an RTF document"),
    ("a.jsonl.bz2", bz2.compress(b"{}"), "", "not by gzip"),
    ("a.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-9], "", "cut short"),
    ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "", "git lfs pull"),
    ("a.txt", "é".encode("utf-8-sig"), "encoding=cp1252", "mark of UTF-8, which contradicts encoding=cp1252"),
    ("a.txt", "\ufeff日本".encode("utf-16-be"), "encoding=utf-16-le", "Give encoding=utf-16."),
    ("a.csv", b"id;body\n1;a", "", "no `text` column. Its first row is: id, body. Name the column to read"),
    ("a.csv", b"1,photo\n2,text\n3,more", "", "no `text` column"),
    ("a.csv", b'id,body\n1,"some\ntext\nhere"', "", "no `text` column"),
    ("a.csv", b"text\na\0", "", "line 2 holds a NUL"),
    ("a.csv", b"id,text\n1,yes, and no", "", "line 2 has 3 cells, and its header 2"),
    ("a.csv", b"text,id\nfirst\nsecond,1", "", "line 2 has 1 cell"),
    ("a.csv", b'id,text\n1,"open\n2,b', "", "line 2 opens a quotation mark"),
    ("a.csv", b"text,Text\na,b", "", "two columns named `text`"),
    ("a.csv", b"id,text\n1,\n", "", "no row has anything in `text`"),
    ("a.txt", b"id\ttext\n1\ta", "", "holds rows of TSV. End its name with .tsv"),
    ("a.txt", b'id\tmessages\n1\t[{"role": "user"}]', "", "holds rows of TSV"),
    ("a.txt", b"id,conversation\n1,[{'from': 'human'}]", "", "holds rows of CSV"),
    ("a.txt", b'{"messages": "cut short', "", "holds rows of JSON"),
    ("a.txt", b"id,text\n1,a", "", "holds rows of CSV"),
    ("a.txt", b"review id,text\n1,a", "", "holds rows of CSV"),
    ("a.txt", b'{"meta": {"a": 1}, "body": "a"}\n{"body": "b"}', "", "holds rows of JSON"),
    ("a.txt", b'["a", "b"]', "", "holds rows of JSON"),
    ("a.tsv", b'id\ttext\n1\t"We\n2\tand\n3\tall"\n', "", "line 2 opens a quotation mark that takes in the rows"),
    ("data", b'{"id": 1, "text": "a"}', "", "holds rows of JSON"),
    ("a.jsonl", b'{"prompt": "a"}', "", "serves only studies that generate"),
    ("a.jsonl", b'{"text": "a"}\n{"text": "b', "max_tokens=1", "line 2 is not valid JSON"),
    ("a.jsonl", json.dumps({"messages": CHAT}).encode(), "", "turn to score"),
    ("a.json", json.dumps([{"messages": CHAT}]).encode(), "text_field=messages", "turn to score"),
    ("a.csv", pd.DataFrame({"messages": [CHAT]}).to_csv().encode(), "", "turn to score"),
    ("a.csv", pd.DataFrame({"messages": [CHAT]}).to_csv().encode(), "text_field=messages", "turn to score"),
]


@pytest.mark.parametrize(("name", "content", "key", "message"), REFUSED, ids=[case[-1][:24] for case in REFUSED])
def test_a_bad_text_is_refused_before_the_model_is_looked_for(name, content, key, message, tmp_path, refusal):
    (tmp_path / name).write_bytes(content)
    assert message in refusal("run", "exp=kl_vs_fp32", "model=./nowhere", f"text={name}", *key.split())


@pytest.mark.parametrize(
    "words",
    [
        "find_policy model=./nowhere verify_text=a.pdf",
        "finetune model=./nowhere text=a.pdf",
        "train tokenizer=./nowhere text=a.pdf",
    ],
)
def test_every_study_reads_its_texts_first(words, tmp_path, refusal):
    (tmp_path / "a.pdf").write_text("%PDF-1.4")
    assert "is a PDF document" in refusal("run", *f"exp={words}".split())


@pytest.mark.heavy
def test_formats_give_the_same_figures_and_the_header_counts_what_is_scored(tiny, cli, tmp_path, quick_compilation):
    frame = pd.DataFrame({"prompt": ["Say it: ", None, None], "body": ["a, b", None, 'c;\n"d"']})
    frame.to_csv(tmp_path / "a.csv.gz", sep=";")
    frame.rename(columns={"body": "text"}).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for words in (["text=a.jsonl"], ["text=a.csv.gz", "text_field=body"]):
        # A token is a byte. The prompt's last position is scored, as it predicts the text.
        printed = cli("run", "exp=kl_vs_fp32", f"model={tiny}", "regimes=fp32", *words)[1]
        assert "(11 tokens, 1 empty row skipped)" in printed
    first, second = pl.load_results("results")
    pd.testing.assert_frame_equal(first.table("positions"), second.table("positions"))
    assert first.summary.positions[0] == 11
    assert "(11 tokens, 1 empty row skipped)" in (first.path / "report.html").read_text("utf-8")
