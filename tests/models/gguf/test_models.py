"""A GGUF file as a checkpoint, and in the studies."""

import dataclasses
import json
import struct

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import precision_lab as pl
from precision_lab import figures
from precision_lab.errors import InputError
from precision_lab.models.differences import other_settings
from precision_lab.models.loader import open_blueprint, open_checkpoint
from precision_lab.models.staged import read_weights
from precision_lab.numerics.presets import get_regime
from precision_lab.profiling.costs import count_weights
from precision_lab.studies.candidates import open_candidate
from precision_lab.studies.inputs import open_inputs
from precision_lab.studies.keys import CandidateKeys, TextSpec
from tests.gguf_files import convert

pytestmark = pytest.mark.usefixtures("quick_compilation")

REPLY = "At dawn, with the gulls."
SHAPED = struct.pack("<2Q", 64, 260)  # the embedding's shape in the header, which its type follows


@pytest.fixture(scope="module")
def llama(original):
    folder = original()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}~{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    turns = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": REPLY}]
    (folder / "chat.jsonl").write_text(json.dumps({"messages": turns}))
    return folder


def computation(config):
    """All of `config`, with RoPE by its effect."""
    rope = config.rope and [*config.rope.frequencies(config.head_size), config.rope.amplitude]
    return dataclasses.replace(config, rope=None), rope or []


@pytest.mark.heavy
def test_an_fp32_file_is_the_model_that_it_was_made_from(each_original, tmp_path):
    file, before = convert(each_original, tmp_path / "a.gguf", "F32"), open_checkpoint(str(each_original))
    after = open_checkpoint(str(file))
    (settings, rope), (own_settings, own_rope) = computation(before.model.config), computation(after.model.config)
    assert own_settings == settings
    assert not other_settings(before.model.config, after.model.config)
    assert_allclose(own_rope, rope, rtol=1e-6)
    for path, values in read_weights(before).items():
        tensor = after.tensors[path]
        assert_allclose(tensor.read(), values, rtol=0, atol=2e-7 if "norm" in path else 0)  # Gemma's have 1 added
        assert_array_equal(tensor.read(1, 3), tensor.read()[1:3])
        assert tensor.read(0, 0).shape == (0, *values.shape[1:])
        assert tensor.stored_bytes == values.nbytes


def test_llama_3s_published_rope_is_recognised(original, tmp_path):
    folder = original("llama3")
    before, after = (open_checkpoint(str(each)) for each in (folder, convert(folder, tmp_path / "a.gguf")))
    assert after.model.config == before.model.config


def test_gemma_27b_is_known_by_its_depth(original, tmp_path):
    file = convert(original("gemma3"), tmp_path / "a.gguf", metadata={"gemma3.block_count": 62})
    assert open_blueprint(str(file)).model.config.score_scale(0) == (64 / 4) ** -0.5


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "the architecture 'mamba' is not implemented"),
        ({"general.type": "adapter"}, {}, "general.type is 'adapter'"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "llama.attention.clamp_kqv is not implemented"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, "llama.rope.scaling.attn_factor is not implemented"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope.scaling.type: Input should be 'none'"),
        ({"llama.rope.dimension_count": 16}, {}, "rope.dimension_count differs"),
        ({"llama.attention.value_length": 16}, {}, "attention.value_length differs"),
        ({"llama.attention.causal": False}, {}, "attention.causal"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "attention.head_count_kv differs among layers"),
        ({"llama.block_count": None}, {}, "metadata: block_count: A value is required"),
        ({"llama.block_count": 1}, {}, "holds blk.1.attn_k.weight, for which the model in its metadata has no place"),
        ({"llama.feed_forward_length": 32}, {}, r"has shape \(64, 96\), but its metadata implies \(64, 32\)"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks blk.1.ffn_up.weight, which its metadata calls for"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4)}, "holds blk.0.attn_sinks.weight"),
        ({}, {"rope_freqs.weight": np.ones(3)}, "rope_freqs.weight should be 16 values"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(llama, metadata, tensors, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_checkpoint(str(convert(llama, tmp_path / "a.gguf", "F16", metadata, tensors)))


def test_keys_that_change_nothing_in_llama_cpp_change_nothing(llama, tmp_path, caplog):
    metadata = {"llama.expert_count": 0, "llama.vocab_size": 260, "llama.attention.sliding_window": 8}
    metadata |= {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}
    metadata |= {"tokenizer.ggml.eos_token_id": 2, "tokenizer.ggml.eot_token_id": 7}
    model = open_checkpoint(str(convert(llama, tmp_path / "a.gguf", "F16", metadata)))
    assert (model.model.config, model.end_tokens()) == (open_checkpoint(str(llama)).model.config, [2, 7])
    assert "sliding_window is ignored" in caplog.text


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    """On a conversation, with a file that is exact but for its padding and a quantised one with a wrong setting."""
    out, embedding = tmp_path_factory.mktemp("run"), load_file(llama / "model.safetensors")["model.embed_tokens.weight"]
    files = [
        convert(llama, out / "cut.gguf", "F32", tensors={"token_embd.weight": embedding[:257]}),
        convert(llama, out / "q4.gguf", "Q4_0", {"llama.rope.freq_base": 1e4}),
    ]
    (out / "tokenizer.json").write_text("of another model, and not looked at")
    return pl.run("kl_vs_fp32", model=llama, text=llama / "chat.jsonl", regimes="fp32", candidates=files, out=out)


@pytest.mark.heavy
def test_candidates(run):
    summary, tensors = run.table("summary").set_index("regime"), run.table("tensors")
    assert summary.positions.tolist() == [len(REPLY) + 1] * 3
    assert summary.kl_mean["cut.gguf"] == 0
    assert summary.kl_mean["q4.gguf"] > 1e-3
    assert set(tensors[tensors.stored_dtype == "Q4_0"].bits_per_weight) == {4.5}
    assert set(tensors[tensors.relative_error > 0].regime) == {"q4.gguf"}
    (remark,) = [sentence for sentence in run.findings if "is not set up as the original" in sentence]
    assert remark.startswith("q4.gguf")
    assert ": the RoPE base is 10,000, and the original's is 700." in remark


def test_the_figures_of_candidates_show_the_tables(run):
    summary, tensors = run.table("summary"), run.table("tensors")
    (axes,), q4 = figures.kl_by_size(summary).axes, summary.iloc[-1]
    assert [line.get_xydata().tolist() for line in axes.lines if line.get_marker() == "o"] == [
        [[q4.bits_per_weight, q4.kl_mean]]
    ]
    assert "cut.gguf: 0" in [text.get_text() for text in axes.texts]
    (axes,) = figures.worst_tensors(tensors).axes
    shown = [line.get_xdata()[0] for line in axes.lines if line.get_marker() == "o"]
    assert shown == tensors.relative_error.nlargest(5).tolist()


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_bits_and_errors_of_a_mixture_cover_every_expert(name, original, tmp_path):
    folder = original(name)
    inputs, file = open_inputs(str(folder), TextSpec("bundled:paragraph"), 8), convert(folder, tmp_path / "a", "Q4_0")
    candidate = open_candidate(CandidateKeys(model=str(file)), inputs)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    count = sum(tensor.n_elements for tensor in stored.values())
    assert candidate.bits_per_weight == 8 * sum(tensor.n_bytes for tensor in stored.values()) / count

    row = candidate.tensors(inputs.pretrained, scores={}).set_index("tensor").loc["blk.1.ffn_up_exps.weight"]
    exact = read_weights(inputs.pretrained)["layers.1.mlp.experts.up.weight"]
    error = gguf.dequantize(stored[row.name].data, gguf.GGMLQuantizationType.Q4_0) - exact
    assert (row.bits_per_weight, row.elements) == (4.5, exact.size)
    assert row.relative_error == pytest.approx(np.linalg.norm(error) / np.linalg.norm(exact), rel=1e-5)

    # MXFP4 takes 4.25 bits for each weight of attention and of the experts, and leaves the router in BF16.
    narrow = sum(t.n_elements for name, t in stored.items() if "blk" in name and t.tensor_type.name == "Q4_0")
    bits = count_weights(inputs.pretrained).bits_per_weight(get_regime("mxfp4"), count)
    assert bits == pytest.approx((4.25 * narrow + 16 * (count - narrow)) / count)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-100]), "a.gguf is truncated: it has"),
        (lambda file: file.write_bytes(file.read_bytes().replace(SHAPED + b"\x02", SHAPED + b"\x63")), "in type 99"),
        (lambda file: file.rename(file.with_name("a-00001-of-00002.gguf")), "has no a-00002-of-00002.gguf"),
    ],
    ids=["truncated", "unknown type", "missing part"],
)
def test_a_damaged_file_leaves_no_run(damage, message, llama, refusal, tmp_path):
    damage(convert(llama, tmp_path / "a.gguf", "Q4_0"))
    (file,) = tmp_path.iterdir()
    assert message in refusal("run", "exp=kl_vs_fp32", f"model={llama}", f"candidates={file}")
    assert message in refusal("run", "exp=checkpoint_audit", f"model={file}")


def test_a_candidate_with_other_tokens_is_refused(llama, refusal, tmp_path):
    embedding = load_file(llama / "model.safetensors")["model.embed_tokens.weight"]
    cut = convert(llama, tmp_path / "cut.gguf", tensors={"token_embd.weight": embedding[:255]})
    other = convert(llama, tmp_path / "other.gguf", metadata={"tokenizer.ggml.tokens": ["!", "x"]})
    words = "run", "exp=kl_vs_fp32", f"model={llama}"
    assert "it has 255 tokens in its vocabulary, and the original has 260" in refusal(*words, f"candidates={cut}")
    assert "its token 1 is 'x'" in refusal(*words, f"candidates={other}")


def test_a_file_as_the_model_brings_its_tokenizer_and_its_template(llama, run, tmp_path):
    file = convert(llama, tmp_path / "a.gguf", "F32")
    (tmp_path / "chat_template.jinja").write_text("of another model, and the file has its own")
    own = pl.run("kl_vs_fp32", model=file, text=llama / "chat.jsonl", regimes="fp32", out=tmp_path)
    assert_array_equal(own.table("positions").nll, run.table("positions").query("regime == 'fp32'").nll)
    assert "blk.1" in set(own.table("layers").module)


@pytest.mark.parametrize(("name", "metadata"), [("mixtral", {}), ("llama3", {"general.architecture": "other"})])
def test_checkpoint_audit_counts_the_decoded_weights(name, metadata, original, tmp_path):
    file = convert(original(name), tmp_path / "a.gguf", "Q4_1", metadata)
    run = pl.run("checkpoint_audit", model=file, formats="fp16", out=tmp_path)
    stored = [tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name != "rope_freqs.weight"]
    values = np.concatenate([gguf.dequantize(tensor.data, tensor.tensor_type).ravel() for tensor in stored])
    (row,) = run.table("summary").fillna(0).itertuples()
    assert (row.elements, row.changed) == (values.size, np.sum(values != values.astype(np.float16)))
    assert row.max_abs == pytest.approx(np.abs(values).max(), rel=1e-7)
    assert row.kv_bytes_per_token == (0 if metadata else 2 * 2 * 2 * 32 * 2)
