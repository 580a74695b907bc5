#!/usr/bin/env bash
# Makes the runs in results/published anew, then the picture and the notebook. Run it from the repository's root.
# It needs WikiText-2's wiki.test.raw in data/. That text is kept out of the stored tables.
# It also needs GGUF files that llama.cpp has quantised: two of SmolLM2-135M in data/, and five of its Instruct in data/instruct/.
set -euo pipefail

# The runs are made in a folder of their own, so that their printed commands name no other than results/.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
ln -s "$PWD/data" "$work/data"
run() { (cd "$work" && python -m precision_lab run "$@"); }

for model in HuggingFaceTB/SmolLM2-135M openai-community/gpt2 EleutherAI/pythia-160m; do
    run exp=kl_vs_fp32 model=$model text=data/wiki.test.raw seq_len=256 max_tokens=2048 store_tokens=false \
        'regimes=[bf16,fp16,fp64]'
done
run exp=kl_vs_fp32 regimes=bf16,int8,int4,nf4 candidates=data/q8_0.gguf,data/q4_k_m.gguf
run exp=find_mix model=HuggingFaceTB/SmolLM2-135M-Instruct max_size=103668480 \
    candidates="$(printf 'data/instruct/%s.gguf\n' Q4_0 IQ4_NL Q4_K_M Q5_K_M Q8_0 | paste -sd,)"
run exp=engine_mismatch sampler=bf16
run exp=rope_positions
run exp=greedy_divergence
run exp=checkpoint_audit
run exp=activation_audit
run exp=activation_audit model=EleutherAI/pythia-160m 'regimes=[bf16,fp16]'
run exp=find_policy model=HuggingFaceTB/SmolLM2-135M base=int4 kl_budget=0.25 text=bundled:passages
run exp=find_policy
run exp=format_ladder
run exp=formats
run exp=accumulation
run exp=fp8_attention
run exp=throughput
run exp=grad_underflow
run exp=train

rm -r "$work"/results/*/checkpoints "$work"/results/*/models # too large to keep
rm -r results/published
mv "$work/results" results/published

python - <<'PYTHON'
import nbformat
from nbclient import NotebookClient

import precision_lab as pl
from precision_lab import figures

runs = [run for run in pl.load_results("results/published") if "wiki" in run.manifest.get("text", {}).get("name", "")]
figures.kl_by_regime(pl.Results(runs).summary).savefig("docs/kl_by_regime.png", dpi=150)
notebook = nbformat.read("results/analysis.ipynb", as_version=4)
NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": "results/published"}}).execute()
nbformat.write(notebook, "results/analysis.ipynb")
PYTHON
