"""Counts against ml_dtypes' own casts and PyTorch's, and checkpoints that no family knows."""

import importlib
import json
import tracemalloc

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from huggingface_hub.errors import EntryNotFoundError
from safetensors.numpy import load_file, save_file

import precision_lab as pl
from precision_lab.analysis.weights import COUNTS, count_casts
from precision_lab.models.inventory import cached_values_per_token
from precision_lab.numerics.formats import get_format
from tests.printing import check_printed_form

EVERY_16_BITS = np.arange(2**16, dtype=np.uint16)


def around_every_tie():
    """Every FP16 and BF16 value, the midpoints between them, and the FP32 neighbours of both."""
    grids = [EVERY_16_BITS.view(dtype).astype(np.float32) for dtype in (np.float16, ml_dtypes.bfloat16)]
    values = np.concatenate([*grids, *(grid[1:] / 2 + grid[:-1] / 2 for grid in grids), np.float32([65520])])
    return np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])


@pytest.fixture
def audit(tmp_path):
    return lambda model, **keys: pl.run("checkpoint_audit", model=model, out=tmp_path / "results", **keys)


@pytest.mark.parametrize("stored", [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("target", ["fp32", "bf16", "fp16", "e4m3", "e5m2", "e2m1"])
@np.errstate(all="ignore")
def test_counts_equal_those_of_a_real_cast(stored, target):
    values, fmt = around_every_tie().astype(stored), get_format(target)
    before = values.astype(np.float32)
    before = before[np.isfinite(before)]
    after = before.astype(fmt.dtype).astype(np.float32)
    is_small = (before != 0) & (abs(before) < ml_dtypes.finfo(fmt.dtype).smallest_normal)
    overflows = abs(before) >= 7 if target == "e2m1" else ~np.isfinite(after)  # E2M1's cast saturates
    expected = [overflows.sum(), is_small.sum(), ((before != 0) & (after == 0)).sum(), (before != after).sum()]

    (row,) = count_casts(np.array_split(values, 3), [fmt])
    assert [row[name] for name in COUNTS] == expected
    assert [row["elements"], row["nonfinite"], row["max_abs"]] == [len(values), len(values) - len(before), before.max()]


def test_a_file_of_any_architecture(audit, tmp_path):
    tensors = {
        "h.0.attn.bias": np.float32([1e5, 1e-5, 2e-8, 0, 1 + 2**-11, np.nan]),  # a buffer only in GPT-2
        "scalar": np.array(0.5, np.float16),
        "empty": np.zeros((0, 3), np.float64),
        "eight": np.array([448, 2**-9], ml_dtypes.float8_e4m3fn),
        "eight_scale": np.float32([0.5]),
        "steps": np.int64([10**6]),
    }
    save_file(tensors, tmp_path / "any.safetensors")
    run = audit(tmp_path / "any.safetensors", formats=["FLOAT16", "tf32", "fp16"])
    columns = ["format", "elements", "max_abs", *COUNTS, "nonfinite", "weight_bytes"]
    assert run.summary[columns].to_numpy().tolist() == [
        ["fp16", 9, 1e5, 1, 2, 1, 4, 1, 18],
        ["tf32", 9, 1e5, 0, 0, 0, 4, 1, 36],
    ]
    assert run.summary.kv_bytes_per_token.isna().all()
    assert run.table("headers").dtype.tolist() == ["F8_E4M3", "F32", "F64", "F32", "F16", "I64"]
    assert "h.0.attn.bias reaches 100,000, and the ceiling is 65,504" in " ".join(run.findings)
    check_printed_form(run)
    assert pl.run(run.path / "config.yaml").summary.equals(run.summary)


def test_a_known_familys_buffers_and_tied_copies_are_listed_apart(audit, copy_checkpoint):
    folder = copy_checkpoint("gpt2", dtype="float32")
    tensors = {name: np.array(x) for name, x in load_file(folder / "model.safetensors").items()}
    extra = {"lm_head.weight": tensors["transformer.wte.weight"].copy(), "h.0.attn.masked_bias": np.float32([-1e9])}
    save_file(tensors | extra, folder / "model.safetensors")
    run = audit(folder)
    assert run.summary.elements.tolist() == [sum(x.size for x in tensors.values())] * 2
    assert run.summary.overflow.tolist() == [0, 0]
    assert run.summary.kv_bytes_per_token.tolist() == [2 * 2 * 24 * 2] * 2
    assert run.table("headers").query("kind != 'weight'").kind.tolist() == ["buffer", "copy"]
    assert run.notes[0].endswith("in BF16. Its config.json says float32.")


@pytest.mark.parametrize("family", ["gemma3", "gemma3_vision"])
def test_a_language_model_is_sent_on_to_the_audit_of_its_activations(audit, copy_checkpoint, family):
    assert any("exp=activation_audit" in sentence for sentence in audit(copy_checkpoint(family)).findings)


def test_a_pipeline_in_a_folder_or_on_the_hub(audit, tmp_path, monkeypatch):
    for part in ("unet", "vae", ".cache"):
        (tmp_path / "pipe" / part).mkdir(parents=True)
        save_file({"w": np.ones(3, np.float32)}, tmp_path / "pipe" / part / "weights.safetensors")

    def download(repo, filename, **options):
        if not (tmp_path / "pipe" / filename).exists():
            raise EntryNotFoundError(filename)
        return tmp_path / "pipe" / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *args, **kwargs: tmp_path / "pipe")
    for model in (tmp_path / "pipe", "owner/pipe"):
        assert audit(model).table("headers").tensor.tolist() == [f"{p}/weights.safetensors:w" for p in ("unet", "vae")]


def test_a_file_with_no_float_is_a_result(audit, tmp_path):
    save_file({"ids": np.int8([1])}, tmp_path / "a.safetensors")
    assert audit(tmp_path / "a.safetensors").findings[0] == "There is no float weight to cast."


def test_a_large_tensor_is_never_whole_in_memory(audit, tmp_path):
    size = 2**28
    header = json.dumps({"w": {"dtype": "BF16", "shape": [1, size // 2], "data_offsets": [0, size]}}).encode()
    with (tmp_path / "a.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size)
    importlib.import_module("precision_lab.studies.checkpoint_audit")
    tracemalloc.start()
    try:
        assert audit(tmp_path / "a.safetensors").summary.elements[0] == size // 2
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()


UNKNOWN = {"model_type": "new", "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}


@pytest.mark.parametrize(
    ("config", "kibibytes"),
    [
        (UNKNOWN | {"num_key_value_heads": 8}, 128),
        ({"text_config": UNKNOWN | {"num_key_value_heads": 8, "head_dim": 64}}, 64),
        (UNKNOWN | {"architectures": ["NewForCausalLM"]}, 512),
        (
            UNKNOWN
            | {
                "model_type": "qwen3",
                "vocab_size": 9,
                "intermediate_size": 9,
                "num_hidden_layers": 36,
                "num_key_value_heads": 8,
            },
            144,
        ),
        (UNKNOWN | {"architectures": ["BertModel"]}, None),
        (UNKNOWN | {"num_key_value_heads": 32, "kv_lora_rank": 512}, None),
        (UNKNOWN | {"num_key_value_heads": 8, "layer_types": ["linear_attention"]}, None),
    ],
)
def test_a_16_bit_cache_where_the_config_tells(config, kibibytes):
    assert cached_values_per_token(config) == (kibibytes and kibibytes * 1024 // 2)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.bin", "is no .safetensors file"), ("a.safetensors", "truncated or damaged"), ("", "has no safetensors file")],
)
def test_what_is_no_checkpoint_is_refused(name, message, refusal, tmp_path):
    (tmp_path / (name or "a.pt")).write_bytes(b"not a header")
    assert message in refusal("run", "exp=checkpoint_audit", f"model={tmp_path / name}")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "max_abs", "counts", "buffers"),
    [
        ("HuggingFaceTB/SmolLM2-135M", 9.3125, [134_515_008, 0, 43_080, 19, 3_615], 0),
        ("openai-community/gpt2", 17.4193, [124_439_808, 0, 62_224, 43, 124_423_782], 12_582_912),
    ],
)
def test_counts_equal_pytorchs(model, max_abs, counts, buffers, audit):
    run = audit(model, formats="fp16")
    assert run.summary.loc[0, ["elements", *COUNTS]].tolist() == counts
    assert round(run.summary.max_abs[0], 4) == max_abs
    assert run.table("headers").query("kind == 'buffer'").elements.sum() == buffers
