"""What a candidate adds to a run of `kl_vs_fp32`, against what one more regime adds. Each is a whole process."""

import argparse
import tempfile

from timing import run_command, whole_process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("candidate", help="such as a Q4_K_M file of the model")
    parser.add_argument("text", help="such as WikiText-2's wiki.test.raw")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--regime", default="bf16")
    parser.add_argument("--rounds", type=int, default=2, help="the best counts; the first may have to compile")
    args = parser.parse_args()
    jobs = {
        "FP32": {"regimes": "fp32"},
        "and a regime": {"regimes": args.regime},
        "and a candidate": {"regimes": "fp32", "candidates": args.candidate},
    }
    with tempfile.TemporaryDirectory() as out:
        shared = {"model": args.model, "text": args.text, "seq_len": 512, "max_tokens": args.tokens, "out": out}
        rounds = [
            [whole_process(label, run_command("kl_vs_fp32", **shared, **keys)) for label, keys in jobs.items()]
            for _ in range(args.rounds)
        ]
    for clock in ("seconds", "cpu_seconds"):
        alone, regime, candidate = (min(getattr(cost, clock) for cost in costs) for costs in zip(*rounds, strict=True))
        regime, candidate = regime - alone, candidate - alone
        print(
            f"{clock}: a candidate adds {candidate:.1f} and {args.regime} {regime:.1f}: {candidate / regime:.2f} times"
        )


if __name__ == "__main__":
    main()
