"""Holds the routing figures of `kl_vs_fp32` against Transformers really run in BF16 and FP16. Needs the `torch` extra.

The model is a small Qwen3-MoE with random weights, so it says nothing about a trained one's routing.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import pandas as pd
import torch
from random_checkpoint import write_tokenizer
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import precision_lab as pl

SHAPE = {"vocab_size": 8192, "hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 32}
EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 64, "norm_topk_prob": True}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def route(given: list[torch.Tensor], used: list[torch.Tensor], router: object, inputs: object, outputs: tuple) -> tuple:
    """A hook for every router, which notes its experts, or puts the `given` ones in their place."""
    logits, shares, experts = outputs
    if given:
        experts = given[len(used)]
        shares = logits.float().gather(-1, experts).softmax(-1).to(shares.dtype)
    used.append(experts.sort().values)
    return logits, shares, experts


@torch.no_grad()
def forward(
    folder: Path, dtype: torch.dtype, tokens: torch.Tensor, given: list[torch.Tensor]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Log-probabilities, and each layer's experts."""
    kernels, used = {"attn_implementation": "eager", "experts_implementation": "eager"}, []
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **kernels)
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(functools.partial(route, given, used))
    return model(tokens[None]).logits[0].double().log_softmax(-1), used


def in_transformers(folder: Path, tokens: torch.Tensor) -> pd.DataFrame:
    (log_p, experts), rows = forward(folder, torch.float32, tokens, []), {}
    for name, dtype in DTYPES.items():
        (free, own), (replayed, _) = (forward(folder, dtype, tokens, given) for given in ([], experts))
        kl, arithmetic = (float((log_p.exp() * (log_p - log_q)).sum(-1).mean()) for log_q in (free, replayed))
        share = float((torch.stack(own) != torch.stack(experts)).any(-1).any(0).double().mean())
        rows[name] = {"rerouted_share": share, "kl_routing": kl - arithmetic, "kl_arithmetic": arithmetic}
    return pd.DataFrame(rows).T


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.manual_seed(0)
        config = Qwen3MoeConfig(initializer_range=0.1, **SHAPE, **EXPERTS)
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
        write_tokenizer(folder / "tokenizer.json")
        run = pl.run("kl_vs_fp32", model=folder, text="bundled:long", regimes=list(DTYPES), out=folder)
        tokens = run.table("positions").query("regime == 'fp32' and window == 0").token_id.tolist()
        assert len(tokens) == run.summary.positions[0]
        theirs = in_transformers(folder, torch.tensor(tokens))
        ours = run.summary.set_index("regime").loc[theirs.index, theirs.columns]
        print(f"{len(tokens)} tokens", pd.concat({"precision_lab": ours, "Transformers": theirs}), sep="\n")


if __name__ == "__main__":
    main()
