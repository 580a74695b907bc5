"""Times `kl_vs_fp32` on a long text of random words, beside PyTorch on the same device, each as a whole process."""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

from timing import run_command, whole_process

from precision_lab.data.texts import read_documents

SEQ_LEN = 512


def write_text(path: Path, tokens: int) -> None:
    """Each word is at least one token."""
    words = [word for document in read_documents("bundled:long") for word in document.text.split()]
    path.write_text(" ".join(random.Random(0).choices(words, k=tokens)), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, such as random_checkpoint.py writes")
    parser.add_argument("--platform", choices=["cpu", "gpu", "tpu"], required=True, help="a TPU gets no PyTorch")
    parser.add_argument("--windows", type=int, default=584, help="by default about as long as WikiText-2's test set")
    parser.add_argument("--out", default="results", help="the folder for the runs")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has torch and transformers")
    args = parser.parse_args()
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)  # the first run must find none

    with tempfile.TemporaryDirectory() as scratch:
        write_text(text := Path(scratch, "random-words.txt"), tokens := args.windows * SEQ_LEN)
        keys = {"model": args.model, "text": text, "seq_len": SEQ_LEN, "max_tokens": tokens, "store_tokens": False}
        ours = run_command("kl_vs_fp32", **keys, platform=args.platform, out=args.out)
        commands = {"first run": ours, "run again": ours}
        if args.platform != "cpu":  # which takes three passes only if told to
            commands["three_pass=false"] = [*ours, "three_pass=false"]
        if args.platform != "tpu":
            script, job = Path(__file__).with_name("kl_pytorch.py"), (args.model, text, args.windows, SEQ_LEN)
            commands["PyTorch"] = [args.torch_python, str(script), *map(str, job), f"--platform={args.platform}"]
        costs = {label: whole_process(label, each, {"XDG_CACHE_HOME": scratch}) for label, each in commands.items()}

    for label, cost in costs.items():
        print(f"\n{label}:", *(line for line in cost.output.splitlines() if "nats" in line), sep="\n")
        first, again = (cost.seconds / costs[own].seconds for own in ("first run", "run again"))
        print(f"It takes {first:.2f} times as long as the first run, and {again:.2f} times as long as the second.")


if __name__ == "__main__":
    main()
