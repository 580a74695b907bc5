"""Holds the verdicts on random programs against what they really do in BF16, in FP16 and under autocast.

    python -m benchmarks.differential --count 1000 --results a.jsonl               # run it again to resume
    python -m benchmarks.differential --count 1000 --results b.jsonl --start 1000  # in a second process
    python -m benchmarks.differential --report a.jsonl b.jsonl
    python -m benchmarks.differential --count 120 --kinds planted_jax planted_linen planted_torch
    python -m benchmarks.differential --show torch 17                              # its source, and what was said

Seeds take the kinds in turn. The status is 1 if anything that must never happen did, if 5% of the sound programs are
`unverified`, or if fewer than 9 in 10 planted lines are named.
"""

import argparse
import gc
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mean

import jax

from precision_lab.devices import compiler
from precision_lab.devices.haste import hasty_options
from tests.differential import checks
from tests.differential.programs import FRAMEWORKS
from tests.differential.sources import source
from tests.differential.trials import KINDS, programs_of, trial

MOST_UNVERIFIED, MOST_MISSED = 0.05, 0.1


def compile_quickly():
    """These programs are so small that nearly all of their cost is compilation. The canaries still run."""
    quick, strict_options = hasty_options(compiler.default_device()), compiler.strict_options
    compiler.strict_options = lambda device: strict_options(device) | quick
    jax.config.update("jax_disable_most_optimizations", True)
    gc.set_threshold(100_000, 20, 100)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(kinds, seeds, results):
    stored = read(results) if results and results.exists() else []
    done = {(each["kind"], each["seed"]): each for each in stored}
    for seed in seeds:
        kind = kinds[seed % len(kinds)]
        if (kind, seed) not in done:
            done[kind, seed] = trial(kind, seed)
            if results:
                with results.open("a") as file:
                    print(json.dumps(done[kind, seed], default=lambda scalar: scalar.item()), file=file)
            if len(done) % 250 == 0:
                jax.clear_caches()  # each compiled program holds memory maps, of which a process has only so many
    return list(done.values())


def share(check, trials):
    """Prints how many of `trials` fail `check`, and the first few."""
    failed = [f"{each['kind']} {each['seed']}" for each in trials if check(each)]
    fraction = len(failed) / len(trials) if trials else 0.0
    label = check.__name__.replace("_", " ")
    print(f"{label:26}{len(failed):5} of {len(trials):<5}{fraction:7.1%}  {', '.join(failed[:8])}")
    return fraction


def report(trials):
    """Prints the counts, and returns whether they pass."""
    asked = [each for each in trials if each["answers"]]
    sound = list(filter(checks.is_sound, asked))
    print(f"{len(trials)} programs: {len(sound)} sound, {len(asked) - len(sound)} over the budget of {checks.BUDGET},")
    print(f"and {len(trials) - len(asked)} left out, as FP32 fails too or a planted fault was not confirmed.")
    for label, group in ("Sound", sound), ("Over the budget", [each for each in asked if not checks.is_sound(each)]):
        print(f"{label}: {dict(Counter(checks.verdicts(each)[0] for each in group).most_common())}")

    forbidden = [share(check, asked) for check in checks.NEVER]
    scaled = [each for each in sound if each["answers"][0]["question"] == "scaled"]
    judged = [each for each in sound if each["answers"][0]["question"] != "scaled"]
    unverified = share(checks.is_needlessly_unverified, judged)
    share(checks.is_needlessly_failed, judged)
    share(checks.is_needlessly_unusable, scaled)

    planted = [each for each in asked if "planted" in each]
    missed = share(checks.misses_the_line, planted)
    share(checks.misses_the_phase, planted)
    share(checks.misses_the_pass, [each for each in planted if each["planted"]["iteration"] is not None])
    report_time(trials)
    return not any(forbidden) and unverified < MOST_UNVERIFIED and missed <= MOST_MISSED


def report_time(trials):
    calls = defaultdict(list)
    for each in trials:
        for answer in each["answers"]:
            calls[each["kind"], answer["question"]].append(answer["cpu_seconds"])
    inside = sum(map(sum, calls.values())) / len(trials)
    print(f"CPU seconds a program: {mean(each['cpu_seconds'] for each in trials):.2f}, {inside:.2f} in precision_lab")
    for (kind, question), seconds in sorted(calls.items()):
        print(f"  {kind:14}{question:9}{len(seconds):5} calls of {mean(seconds):.2f}")


def show(kind, seed):
    found = trial(kind, seed)
    for program, answer in zip(programs_of(kind, seed), found.pop("answers") or [{}], strict=False):
        print(f"==> {program.naming.path}")
        for number, line in enumerate(source(program).splitlines(), 1):
            print(f"{number:3} {line}")
        print(*answer.pop("findings", []), answer, sep="\n")
    print(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=FRAMEWORKS)
    parser.add_argument("--results", type=Path, help="a file with a line of JSON for each program")
    parser.add_argument("--report", type=Path, nargs="+", help="count what these files hold, and run nothing")
    parser.add_argument("--show", nargs=2, metavar=("KIND", "SEED"))
    options = parser.parse_args()
    if options.report:
        return report([each for path in options.report for each in read(path)])
    compile_quickly()
    if options.show:
        show(options.show[0], int(options.show[1]))
        return True
    return report(run(options.kinds, range(options.start, options.start + options.count), options.results))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
