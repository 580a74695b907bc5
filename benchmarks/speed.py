"""Times `kl_vs_fp32` beside PyTorch and the matmul floor on the same job, each as a whole process, in ratios."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import run_command, whole_process

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a plain text file, such as WikiText-2's wiki.test.raw")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("--avx2", action="store_true", help="time PyTorch again, kept from 16-bit instructions")
    args = parser.parse_args()
    job = [args.model, args.text, str(args.windows), str(args.seq_len)]

    floor = float(subprocess.check_output([sys.executable, HERE / "floor.py", args.model, *job[2:]]))
    with tempfile.TemporaryDirectory() as out:
        tokens = args.seq_len * args.windows
        command = run_command(
            "kl_vs_fp32", model=args.model, text=args.text, seq_len=args.seq_len, max_tokens=tokens, out=out
        )
        ours = {
            label: whole_process(label, command, {"XDG_CACHE_HOME": out, "HF_HOME": _hub_home()})
            for label in ("first run", "run again")
        }
    narrowed = {
        "PyTorch on AVX2": {
            "ATEN_CPU_CAPABILITY": "avx2",
            "ONEDNN_MAX_CPU_ISA": "AVX2",
            "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        }
    }
    peers = {
        label: whole_process(label, [args.torch_python, str(HERE / "kl_pytorch.py"), *job], environment)
        for label, environment in ({"PyTorch": {}} | (narrowed if args.avx2 else {})).items()
    }

    for cost in (ours["first run"], peers["PyTorch"]):
        print(*(line for line in cost.output.splitlines() if "nats" in line), sep="\n")
    for label, own in ours.items():
        print(f"{label}: {own.seconds / floor:.2f} times the floor of {floor:.1f} s")
        for name, peer in peers.items():
            time, memory = peer.seconds / own.seconds, peer.gigabytes / own.gigabytes
            print(f"  {name} takes {time:.2f} times as long, and {memory:.1f} times the memory")


def _hub_home() -> str:
    """The compilation cache starts empty, but models must not be fetched anew."""
    from huggingface_hub.constants import HF_HOME

    return HF_HOME


if __name__ == "__main__":
    main()
