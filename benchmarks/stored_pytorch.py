"""Quantises SmolLM2-135M with its makers' libraries, and prints the mean KL of each file as Transformers runs it.

It needs `compressed-tensors` and `bitsandbytes`. Run it from the repository's root as
`python -m benchmarks.stored_pytorch FOLDER`, and then the command that it prints.
"""

import functools
import sys
from pathlib import Path

import torch

from precision_lab.studies.inputs import open_inputs
from precision_lab.studies.keys import TextSpec
from tests.fixtures.quantise import ALL, FP8_CACHE, by_bitsandbytes, by_compressed_tensors, load

MODEL, TEXT = "HuggingFaceTB/SmolLM2-135M", "bundled:long"
MAKERS = {
    "W4A16": functools.partial(by_compressed_tensors, groups=[("W4A16", ALL, {"weights": {"group_size": 64}})]),
    "W8A8": functools.partial(by_compressed_tensors, groups=[("W8A8", ALL)]),
    "FP8": functools.partial(by_compressed_tensors, groups=[("FP8_DYNAMIC", ALL)], cache=FP8_CACHE),
    "NF4": functools.partial(by_bitsandbytes, kind="nf4", twice=True),
}


@torch.no_grad()
def main(folder):
    (window,) = open_inputs(MODEL, TextSpec(TEXT), None).windows
    tokens = torch.tensor(window.tokens)[None].long()
    expected = load(MODEL)(tokens).logits[0].double().log_softmax(-1)
    for name, make in MAKERS.items():
        found = make(folder / name, MODEL)[1](tokens).logits[0].double().log_softmax(-1)
        kl = (expected.exp() * (expected - found)).sum(-1)
        print(f"{name}: {kl.mean():.5g} over {len(kl)} positions", flush=True)
    candidates = ",".join(str(folder / name) for name in MAKERS)
    print(f"python -m precision_lab run exp=kl_vs_fp32 model={MODEL} text={TEXT} 'candidates=[{candidates}]'")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
