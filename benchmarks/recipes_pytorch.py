"""The mean KL of SmolLM2-135M on the bundled passages, with the weight recipes patched into a BF16 model in PyTorch.

Integers are rounded by compressed-tensors and NF4 by bitsandbytes. Run it from the repository's root, beside
`run exp=format_ladder 'regimes=[int8,int4,nf4,mxfp4]'`.
"""

import copy

import torch
from torch.nn.functional import linear, pad
from transformers import AutoModelForCausalLM

from precision_lab.studies.inputs import open_inputs
from precision_lab.studies.keys import TextSpec
from tests.fixtures.record_recipes import integers, normal_float

MODEL = "HuggingFaceTB/SmolLM2-135M"
E2M1 = torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6])  # even codes first, since a tie goes to the first


def int4(weight):
    """The library takes only whole groups, and zeros change no scale."""
    return integers(pad(weight, (0, -weight.shape[1] % 128)), 4, 128)[:, : weight.shape[1]]


def mxfp4(x):
    blocks = x.unflatten(-1, (-1, 32))
    scales = 2 ** (blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30).log2().floor() - 2)
    nearest = ((blocks / scales).abs()[..., None] - E2M1).abs().argmin(-1)
    return (blocks.sign() * E2M1[nearest] * scales).flatten(-2)


RECIPES = {  # what becomes of a weight, and of an activation
    "int8": (lambda w: integers(w.float(), 8), torch.clone),
    "int4": (lambda w: int4(w.float()), torch.clone),
    "nf4": (lambda w: normal_float(w.float()), torch.clone),
    "mxfp4": (lambda w: mxfp4(w.float()), mxfp4),
    "int8, quantised in BF16": (lambda w: integers(w, 8).float(), torch.clone),
    "int4, quantised in BF16": (lambda w: int4(w).float(), torch.clone),
}


@torch.no_grad()
def main():
    windows = [
        torch.tensor(w.tokens)[None].long() for w in open_inputs(MODEL, TextSpec("bundled:passages"), None).windows
    ]
    original = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")
    expected = [original(tokens).logits[0].log_softmax(-1) for tokens in windows]
    for name, (of_weight, of_activation) in RECIPES.items():
        model = copy.deepcopy(original).bfloat16()
        model.model.rotary_emb = original.model.rotary_emb
        for layer in (m for m in model.model.layers.modules() if isinstance(m, torch.nn.Linear)):
            weight = of_weight(layer.weight.data)
            layer.forward = lambda x, w=weight, f=of_activation: linear(f(x.float()), w).bfloat16()
        found = (model(tokens).logits[0].double().log_softmax(-1) for tokens in windows)
        kl = torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in zip(expected, found, strict=True)])
        print(f"{name}: {kl.mean():.4g} over {len(kl)} positions", flush=True)


if __name__ == "__main__":
    main()
