"""The command line. JAX is imported only by the verbs that compute, and only once their input is sound."""

import logging
import sys
from collections.abc import Callable, Sequence

from precision_lab import __version__
from precision_lab.cli.describing import doctor_verb, explain_verb, list_verb
from precision_lab.cli.forms import FORMS
from precision_lab.cli.running import resume_verb, run_verb
from precision_lab.cli.stored import diff_verb, report_verb
from precision_lab.errors import DiskFault, unknown
from precision_lab.exits import Status, supervise
from precision_lab.report.lines import say

USAGE = """\
What FP32, BF16, FP16 and FP8 do to your model.

usage: python -m precision_lab VERB …   (or: precision-lab VERB …)

  run exp=NAME_OR_FILE [key=value …]   Run an experiment, print its findings and store the run
  resume RUN [hosts.…] [mesh.…]        Finish an interrupted training run, given its folder
  report RUN [RUN …] [out=FILE]        One HTML page, with several runs side by side
  diff OLD NEW [fail_on=worse]         What moved between two stored runs, or two sweeps
  list [NAME]                          Experiments and regimes; or one experiment's keys, or one regime
  explain regime=… model=…             The format of every operation, grouped by scope
  doctor [platform=…] [model=…]        What this device really does with each format, and the plan for it
  doctor target=v5e:2x2 [regimes=…]    What the TPU compiler makes of each regime, with no TPU

run, resume, report and diff take --json, which prints a line for each run, or --markdown.
Those and the page quote your own text only with quote=true, which run and report take.

examples:
  python -m precision_lab run exp=kl_vs_fp32
  python -m precision_lab run exp=kl_vs_fp32 model=./my-model text=notes.txt 'regimes=[bf16,fp16_amp]'
  python -m precision_lab run exp=kl_vs_fp32 'sweep.seq_len=[128,512]'
  python -m precision_lab run exp=train 'regimes=[bf16,fp16_scaled]' 'seeds=[0,1]'

Exit status: 0 for a finished run (a NaN is a result), 1 where a fail_on= gate trips, 2 for bad input,
3 for a lost host, 4 for a failing disk, 5 for a damaged run, 70 for a crash, 130 or 143 if interrupted,
and 141 where the output's pipe was closed."""


def main(argv: Sequence[str] | None = None) -> int:
    return supervise(lambda: _dispatch(*(sys.argv[1:] if argv is None else argv)))


def _dispatch(verb: str = "help", *words: str) -> int:
    if verb == "help" or {"-h", "--help"} & {verb, *words}:
        say(USAGE)
        return Status.DONE
    if verb == "--version":
        say(f"precision_lab {__version__}")
        return Status.DONE
    logging.basicConfig(format="%(message)s")
    if verb.lower() not in _VERBS:
        raise unknown("verb", verb, _VERBS)
    try:
        return _VERBS[verb.lower()](words)
    except DiskFault as error:
        for finding in error.findings:
            say(finding, stderr=bool(set(FORMS) & set(words)))
        raise


_VERBS: dict[str, Callable[[Sequence[str]], int]] = {
    "run": run_verb,
    "resume": resume_verb,
    "report": report_verb,
    "diff": diff_verb,
    "list": list_verb,
    "explain": explain_verb,
    "doctor": doctor_verb,
}
