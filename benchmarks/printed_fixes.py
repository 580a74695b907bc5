"""Runs the code that `find_policy` printed in each stack that is installed, and holds its KL against the printed one.

    python -m benchmarks.printed_fixes RUN …       # the folders of stored runs
    python -m benchmarks.printed_fixes --schemes   # each of llm-compressor's schemes, on a small random Llama

llm-compressor pins its own Transformers, so give it an environment of its own. The status is 1 if any KL is off by
more than a factor of 2.
"""

import argparse
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path

import precision_lab as pl
from precision_lab.runs.results import open_run
from precision_lab.studies.experiments import get_experiment
from precision_lab.studies.inputs import open_inputs
from tests import real_stacks

INT8 = {"format": "int8", "block": "row"}
RECIPES = ["int4", "int8", "nf4", "fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4", {"weights": INT8, "activations": INT8}]
RECIPES += [{"weights": {"format": "e2m1", "block": 16, "scale": "e4m3"}}]


def of_run(path):
    run = open_run(Path(path))
    config = get_experiment(str(run.path / "config.yaml")).jobs({})[0].config
    inputs = open_inputs(config.model, config.text_spec._replace(name=config.verify_text), config.seq_len)
    checkpoint, windows = inputs.pretrained.source.find("config.json").parent, inputs.windows
    for row in run.table("stacks").query("code != ''").itertuples():
        if row.stack == "Transformers" and importlib.util.find_spec("transformers"):
            kl = real_stacks.in_transformers(row.code, windows)[1]
        elif row.stack == "llm-compressor" and importlib.util.find_spec("llmcompressor"):
            kl = real_stacks.in_llm_compressor(row.code, checkpoint, windows)[1]
        elif row.stack == "llama.cpp" and shutil.which("llama-quantize"):
            # It scores the second half of one window, and wants text for two.
            text = inputs.tokenizer.decode(windows[0].tokens.tolist())
            with tempfile.TemporaryDirectory() as folder:
                kl = real_stacks.in_llama_cpp(row.code, checkpoint, 3 * text, len(windows[0].tokens), Path(folder))[1]
        else:
            continue
        yield f"{config.model} in {row.stack}", row.kl_mean, kl


def of_schemes(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 260, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.08)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    shutil.copy(Path(real_stacks.__file__).with_name("fixtures") / "tokenizer.json", folder)
    for recipe in RECIPES:
        base = pl.get_regime({"base": "bf16", "recipe": recipe})
        offered = real_stacks.Offered(folder, base, "layers.1.attention.v", "layers.*.mlp.down")
        model, kl = real_stacks.in_llm_compressor(offered.by_stack["llm-compressor"].code, folder, offered.windows)
        quantized = {name for name, module in model.named_modules() if hasattr(module, "weight_scale")}
        assert len(quantized) == 9 and not any("down" in name or "1.self_attn.v" in name for name in quantized)
        yield f"{base.recipe} in llm-compressor", offered.kl("llm-compressor"), kl


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*")
    parser.add_argument("--schemes", action="store_true")
    options, ratios = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for rows in [*map(of_run, options.runs), *[of_schemes(Path(folder))] * options.schemes]:
            for name, printed, real in rows:
                print(f"{name}: printed {printed:.3g}, real {real:.3g}, ratio {real / printed:.2f}", flush=True)
                ratios.append(real / printed)
    return 0 if ratios and all(0.5 < ratio < 2 for ratio in ratios) else 1


if __name__ == "__main__":
    sys.exit(main())
