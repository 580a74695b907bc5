"""`find_mix` on GGUF files, whose command the real `llama-quantize` runs."""

import shlex
import subprocess

import gguf
import numpy as np
import pytest

import precision_lab as pl
from precision_lab.data.texts import read_documents
from precision_lab.runs.findings import Kind
from precision_lab.studies.find_mix.llama_quantize import Entry, Importance, command
from tests import gguf_bridged_files
from tests.gguf_files import convert, quantize
from tests.printing import check_printed_form

pytestmark = [pytest.mark.llama_cpp, pytest.mark.usefixtures("quick_compilation")]

TEXTS = {"text": "bundled:paragraph", "max_tokens": 96}


def tensors_in(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def mix_of(model, files, folder):
    size = (sum(tensor.n_bytes for tensor in tensors_in(file).values()) for file in files[:2])
    return pl.run("find_mix", model=model, candidates=files, max_size=int(np.mean(list(size))), out=folder, **TEXTS)


def built(run, folder):
    """The file that the printed command makes. Each of its matrices must be, to the byte, that of its source."""
    (step,) = run.findings_of(Kind.NEXT)
    subprocess.run(shlex.split(step.code), cwd=folder, check=True, capture_output=True)
    made, rows = tensors_in(folder / "mix.gguf"), run.table("tensors")
    for source, names in rows.groupby("source").tensor:
        expected = tensors_in(folder / source)
        for name in (name for joined in names for name in joined.split(" + ")):
            np.testing.assert_array_equal(made[name].data, expected[name].data)
    assert rows.source.nunique() > 1
    weights = [tensor for name, tensor in made.items() if not name.startswith("rope_")]  # those are settings
    assert sum(tensor.n_bytes for tensor in weights) == run.summary.bytes.iloc[-1]
    return folder / "mix.gguf"


def test_the_command_builds_a_file_with_the_printed_size_and_kl(original, tmp_path):
    """GPT-2 fuses its queries, keys and values. Only one of these files was made with an importance matrix."""
    folder = original("gpt2")
    file = convert(folder, tmp_path / "model.gguf")
    (tmp_path / "text.txt").write_text(next(iter(read_documents("bundled:long"))).text)
    words = f"llama-imatrix -m {file} -f text.txt -o matrix.gguf -c 128 --chunks 2 -t 1"
    subprocess.run(words.split(), cwd=tmp_path, check=True, capture_output=True)
    files = [
        quantize(file, tmp_path / "q4.gguf", "Q4_0", "--imatrix", tmp_path / "matrix.gguf"),
        quantize(file, tmp_path / "q8.gguf", "Q8_0"),
        quantize(file, tmp_path / "q5.gguf", "Q5_1"),
    ]
    run = mix_of(folder, files, tmp_path / "two words")
    check_printed_form(run)
    assert "--imatrix matrix.gguf --" in run.findings_of(Kind.NEXT)[0].code
    keys = {"text": "bundled:long", "max_tokens": TEXTS["max_tokens"], "out": tmp_path}
    measured = pl.run("kl_vs_fp32", model=folder, candidates=[built(run, tmp_path)], **keys)
    (size,) = (each for each in run.findings_of(Kind.CAUTION) if each.startswith("With its header the file takes"))
    assert float(size.split()[6]) == pytest.approx((tmp_path / "mix.gguf").stat().st_size / 1e6, rel=0.01)
    assert measured.summary.kl_mean[1] == pytest.approx(run.summary.kl_mean.iloc[-1], rel=1e-3)


@pytest.mark.parametrize("head_has_it", [False, True])
def test_the_heads_importance_flag_takes_in_no_attention_output(head_has_it):
    """llama-quantize matches any part of a name."""
    matrix = Importance("matrix.gguf", ())
    of_head, of_others = (matrix, None) if head_has_it else (None, matrix)
    others = {f"blk.{layer}.attn_output.weight": Entry("Q4_0", of_others) for layer in range(2)}
    flag = "--exclude-weights" if head_has_it else "--include-weights"
    words = command({"output.weight": Entry("Q6_K", of_head), **others}, "types.txt", "model.gguf").split()
    assert words[3:-3] == ["--imatrix", "matrix.gguf", *(word for name in others for word in (flag, name))]


def test_files_of_two_importance_matrices_get_no_command(original, tmp_path):
    def made_with(kind, dataset):
        metadata = {"quantize.imatrix.file": "imatrix.gguf", "quantize.imatrix.dataset": dataset}
        return convert(folder, tmp_path / f"{kind}.gguf", kind, metadata)

    folder = original("gpt2")
    run = mix_of(folder, [made_with("Q4_0", "code"), made_with("Q5_1", "prose")], tmp_path)
    (step,) = run.findings_of(Kind.NEXT)
    assert "different importance matrices" in step.sentence and step.code.endswith(": all the rest")


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen35moe", "gemma4", "gpt-oss", "phi3"])
def test_a_bridged_models_mix_is_built_too(name, tmp_path):
    folder = gguf_bridged_files.save_original(name, tmp_path / "original")
    file = gguf_bridged_files.convert(name, folder, tmp_path / "f16.gguf", "F16")
    built(
        mix_of(file, [quantize(file, tmp_path / f"{kind}.gguf", kind) for kind in ("Q4_0", "Q8_0")], tmp_path), tmp_path
    )
