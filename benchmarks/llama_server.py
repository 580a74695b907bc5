"""Whether engine_mismatch tells a real llama-server's precision from its faults, on a real model.

    python -m benchmarks.llama_server FOLDER [SEED]

llama.cpp's programs must be on PATH. FOLDER gets the GGUF files, unless it has them, and the runs.
"""

import sys
from pathlib import Path

import huggingface_hub

import precision_lab as pl
from tests.gguf_files import convert, quantize
from tests.servers import llama_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(folder: Path, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    wide, narrow = folder / "instruct-f16.gguf", folder / "instruct-q4_k_m.gguf"
    if not narrow.exists():
        original = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
        quantize(convert(original, wide), narrow, "Q4_K_M")
    servers = {
        "F16": [wide],
        "F16 with an 8-bit cache": [wide, "-ctk", "q8_0", "-ctv", "q8_0"],
        "Q4_K_M": [narrow],
        "F16 with a RoPE base of 90,000 for 100,000": [wide, "--rope-freq-base", "90000"],
    }
    keys = {"model": MODEL, "regimes": "fp16", "new_tokens": 32, "seed": seed, "timeout": 600, "out": folder}
    for name, words in servers.items():
        with llama_server(*words) as url:
            run = pl.run("engine_mismatch", endpoint=url, candidates=[narrow] * (narrow in words), **keys)
        print(name, run.summary[["regime", "tokens", "logprob_rmse", "k3", "verdict"]], *run.findings, sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
