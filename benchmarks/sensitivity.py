"""The scores of one backward pass, against the KL of really swapping each tensor.

    python benchmarks/sensitivity.py MODEL CANDIDATE TEXT [TENSORS [TOKENS]]

It scores every tensor of the candidate, and picks some evenly from their ranking. It then measures the model with
each of those alone taken from the candidate. With 0 tensors it only scores, and prints the peak memory.
"""

import resource
import sys
import time

import numpy as np
import pandas as pd

from precision_lab.devices.compiler import get_backend
from precision_lab.gradients.sensitivity import Change, score_weights
from precision_lab.models.mixed import mixed, with_weights_of
from precision_lab.numerics.presets import get_regime
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.regime_sources import Candidate, compare_regimes
from precision_lab.studies.candidates import open_candidate
from precision_lab.studies.inputs import open_inputs
from precision_lab.studies.keys import CandidateKeys, TextSpec


def main(model, candidate, text, count="12", tokens="1024"):
    inputs, fp32 = open_inputs(model, TextSpec(text, max_tokens=int(tokens)), None), get_regime("fp32")
    original, other = inputs.pretrained, open_candidate(CandidateKeys(model=candidate), inputs).pretrained
    programs, start = Programs(original, get_backend()), time.perf_counter()
    (scores,) = score_weights(original, inputs.windows, [Change(with_weights_of(other, original))], programs)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{len(scores)} scores in {time.perf_counter() - start:.0f} s, with a peak of {peak:.2f} GB", flush=True)
    if not int(count):
        return

    ranked = sorted((weight for weight in scores if len(weight.shape) > 1), key=scores.__getitem__)
    picked = [ranked[i] for i in np.linspace(0, len(ranked) - 1, int(count)).round().astype(int)]
    swaps = [
        Candidate(
            f"{weight.path} ({weight.role})", mixed(original, dict.fromkeys(scores, original) | {weight: other}), fp32
        )
        for weight in picked
    ]
    swaps.append(Candidate("all", with_weights_of(other, original), fp32))
    positions = compare_regimes(original, inputs.windows, [fp32], programs, candidates=swaps).positions
    table = positions.groupby("regime", sort=False).kl.mean()[1:].to_frame("measured")
    table["estimated"] = [*(scores[weight] for weight in picked), sum(scores.values())]
    with pd.option_context("display.float_format", "{:.3g}".format):
        print(table.assign(ratio=table.estimated / table.measured))
    print(f"rank correlation {table[:-1].corr('spearman').iloc[0, 1]:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
