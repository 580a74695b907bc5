"""The command line. JAX is imported only by the verbs that compute, and only once their input is sound."""

import contextlib
import functools
import json
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic

from precision_lab import __version__
from precision_lab.analysis.budgets import DIFF_TOLERANCE
from precision_lab.devices.offline import prepare_tpu_compiler
from precision_lab.errors import DiskFault, InputError, unknown
from precision_lab.exits import Status, supervise
from precision_lab.numerics.formats import BY_NAME
from precision_lab.numerics.presets import get_regime, presets
from precision_lab.records import Lowered, Record, validate
from precision_lab.report.lines import print_pairs, say
from precision_lab.studies.experiments import (
    Experiment,
    charts_of,
    get_experiment,
    list_experiments,
    nest,
    parse_overrides,
)
from precision_lab.studies.keys import DeviceMemory, Hosts, Location, Mesh, Platform, Regimes
from precision_lab.studies.throughput.keys import Shape
from precision_lab.yaml_files import names_yaml_file, read_mapping

if TYPE_CHECKING:
    from precision_lab.runs.results import Run

_FORMS = ("--json", "--markdown")
_Form = str | None

USAGE = """\
What FP32, BF16, FP16 and FP8 do to your model.

usage: python -m precision_lab VERB …   (or: precision-lab VERB …)

  run exp=NAME_OR_FILE [key=value …]   Run an experiment, print its findings and store the run
  resume RUN [hosts.…] [mesh.…]        Finish an interrupted training run, given its folder
  report RUN [RUN …] [out=FILE]        One HTML page, with several runs side by side
  diff OLD NEW [fail_on=worse]         What moved between two stored runs of one study
  list [NAME]                          Experiments and regimes; or one experiment's keys, or one regime
  explain regime=… model=…             The format of every operation, grouped by scope
  doctor [platform=…] [model=…]        What this device really does with each format, and the plan for it
  doctor target=v5e:2x2 [regimes=…]    What the TPU compiler makes of each regime, with no TPU

run, resume, report and diff take --json, which prints a line for each run, or --markdown.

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
            say(finding, stderr=bool(set(_FORMS) & set(words)))
        raise


def _run(words: Sequence[str]) -> int:
    words, form = _without_form(words)
    overrides = parse_overrides(words)
    if "exp" not in overrides:
        raise InputError("Name an experiment, as in `run exp=kl_vs_fp32`. `list` shows them all.")
    jobs = get_experiment(str(overrides.pop("exp"))).jobs(overrides)

    from precision_lab.runner import execute

    return max(_conclude(functools.partial(execute, job), form) for job in jobs)


def _conclude(work: Callable[[], "Run"], form: _Form) -> int:
    from precision_lab.devices.hosts import is_writer

    with contextlib.redirect_stdout(sys.stderr if form else sys.stdout):  # a task of the user's may print
        run = work()
    if is_writer():
        _print_run(run, form)
    return Status.GATE_TRIPPED if run.manifest.get("gate_tripped") else Status.DONE


def _print_run(run: "Run", form: _Form) -> None:
    from precision_lab.report.exchange import run_as_json, run_as_markdown
    from precision_lab.report.terminal import print_run

    if form:
        print((run_as_json if form == "--json" else run_as_markdown)(run), flush=True)
    else:
        print_run(run)


def _without_form(words: Sequence[str]) -> tuple[list[str], _Form]:
    """The other words, and the option that says in what form to print, if there is one."""
    forms = [form for form in _FORMS if form in words]
    if len(forms) > 1:
        raise InputError("Give --json or --markdown. `report RUN` prints a stored run in the other.")
    return [word for word in words if word not in forms], forms[0] if forms else None


class _ResumeKeys(Record):
    hosts: Hosts = Hosts()
    mesh: Mesh = Mesh()


def _resume(words: Sequence[str]) -> int:
    words, form = _without_form(words)
    folders = [word for word in words if not word.lower().startswith(("hosts.", "mesh.", "hosts=", "mesh="))]
    if len(folders) != 1 or not (path := Path(folders[0]).expanduser()).is_dir():
        raise InputError("Name the folder of one run, as in `resume results/20250101-120000-train-1a2b3c`.")
    keys = parse_overrides(word for word in words if word not in folders)
    validate(_ResumeKeys, nest(keys))

    from precision_lab.runner import resume

    return _conclude(functools.partial(resume, path, keys), form)


class _ReportKeys(Record):
    out: Location | None = None


def _folders_and_keys(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    is_folder = {word: ("=" not in word and word[:2] != "--") or Path(word).expanduser().is_dir() for word in words}
    return list(filter(is_folder.get, words)), parse_overrides(word for word in words if not is_folder[word])


def _report(words: Sequence[str]) -> int:
    words, form = _without_form(words)
    folders, given = _folders_and_keys(words)
    keys = validate(_ReportKeys, given)
    if not folders:
        raise InputError("Name the folders of runs, as in `report results/20250101-120000-train-1a2b3c`.")

    from precision_lab.report.export import export, run_folder
    from precision_lab.runs.results import open_finished

    if form:
        if keys.out:
            raise InputError(f"{form} prints, and writes no page. Leave out= out, and redirect the output.")
        for run in [open_finished(run_folder(folder)) for folder in folders]:
            _print_run(run, form)
        return Status.DONE
    made = export(folders, keys.out, charts_of)
    if len(made.runs) > 1:
        print_pairs({letter: run.name for letter, run in made.runs.items()})
    for sentence in (*made.differences, *made.omissions):
        say(f"warning: {sentence}", stderr=True)
    say(f"Wrote {made.page}")
    return Status.RUN_DAMAGED if made.omissions else Status.DONE


class _DiffKeys(Record):
    fail_on: Annotated[Literal["worse", "changed"] | None, Lowered] = None
    tolerance: float = pydantic.Field(DIFF_TOLERANCE, ge=0)


def _diff(words: Sequence[str]) -> int:
    words, form = _without_form(words)
    folders, given = _folders_and_keys(words)
    keys = validate(_DiffKeys, given)
    if len(folders) != 2:
        raise InputError("Name two runs, the old and the new, as in `diff baseline results fail_on=worse`.")

    from precision_lab.report.changes import compare_runs
    from precision_lab.report.exchange import changes_as_json, changes_as_markdown
    from precision_lab.runs.results import newest_run

    old, new = (newest_run(Path(folder).expanduser()) for folder in folders)
    changes = compare_runs(old, new, keys.tolerance)
    if keys.fail_on:
        changes.check_same_text()
    is_tripped = {"worse": changes.is_worse, "changed": changes.has_changed, None: False}[keys.fail_on]
    if form:
        print((changes_as_json if form == "--json" else changes_as_markdown)(changes, is_tripped))
    else:
        say(f"{new.path} against {old.path}\n", style="bold")
        say("\n".join([*changes.findings, *["The fail_on gate tripped."] * is_tripped]))
        for sentence in changes.cautions:
            say(f"warning: {sentence}", stderr=True)
    return Status.GATE_TRIPPED if is_tripped else Status.DONE


def _list(words: Sequence[str]) -> int:
    experiments = {experiment.name: experiment for experiment in list_experiments()}
    if not words:
        say("Experiments", style="underline")
        print_pairs({name: experiment.description for name, experiment in experiments.items()})
        say("\nRegimes", style="underline")
        print_pairs({name: fields["description"] for name, fields in presets().items()})
    for word in words:
        is_file = names_yaml_file(word)
        if word.lower() in experiments or (is_file and "study" in read_mapping(Path(word))):
            _print_keys(get_experiment(word))
        elif is_file or "=" in word or word.startswith("{") or word.lower() in (*presets(), *BY_NAME, "half"):
            regime = get_regime(parse_overrides([f"regime={word}"])["regime"])
            say(f"# {regime.describe()}\n{regime.to_yaml().rstrip()}")
        else:
            raise unknown("experiment or regime", word, [*experiments, *presets()])
    return Status.DONE


def _print_keys(experiment: Experiment) -> None:
    jobs = experiment.jobs({})
    values = jobs[0].config.model_dump(mode="json") | {"hosts": jobs[0].hosts.model_dump()}
    say(f"{experiment.name}: {experiment.description}\n")
    fields = experiment.config_class.model_fields
    pairs = {key: f"{_as_typed(values[key])}\n  {field.description}" for key, field in reversed(fields.items())}
    print_pairs(pairs | {f"sweep.{key}": _as_typed([job.swept[key] for job in jobs]) for key in jobs[0].swept})


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_as_typed(item)}' for key, item in value.items())}}}"
    return value if isinstance(value, str) else json.dumps(value)


class _ExplainKeys(Record):
    regime: Any
    model: Location = pydantic.Field(default_factory=lambda: get_experiment("kl_vs_fp32").keys["model"])


def _explain(words: Sequence[str]) -> int:
    keys = validate(_ExplainKeys, parse_overrides(words))
    regime = get_regime(keys.regime)

    from precision_lab.evaluation.explanation import explain_model
    from precision_lab.report.terminal import print_table

    say(f"{regime.name}: {regime.describe()}")
    print_table(explain_model(keys.model, regime), justify="left", paged=False)
    return Status.DONE


class _DoctorKeys(Record):
    platform: Platform = None
    model: Location | None = None
    device_memory: DeviceMemory = None


class _TargetKeys(Shape):
    target: str
    regimes: Regimes = pydantic.Field(default=("bf16", "fp16", "device_default"), validate_default=True)
    mesh: Mesh | None = None


def _doctor(words: Sequence[str]) -> int:
    if "target" in (overrides := parse_overrides(words)):
        return _doctor_target(validate(_TargetKeys, nest(overrides)))
    keys = validate(_DoctorKeys, overrides)

    import jax

    from precision_lab.devices.compiler import get_backend
    from precision_lab.devices.doctor import examine, examine_products
    from precision_lab.evaluation.plan import WEIGHTS_SHARE, plan_for
    from precision_lab.models.pretrained import open_config
    from precision_lab.report.terminal import print_table

    backend = get_backend(keys.platform).filling(keys.device_memory)
    model = open_config(keys.model).model if keys.model else None
    say(f"{backend.device.device_kind}, JAX {jax.__version__}", style="bold")
    print_table(examine(backend))
    print_pairs(examine_products(backend))
    _print_options(backend.options)
    if backend.memory:
        say(f"Weights that are stored in up to {WEIGHTS_SHARE * backend.memory / 1e9:.3g} GB stay on the device.")
    if model:
        say("The plan for three regimes and windows of 512 tokens:")
        print_pairs({key: _as_typed(value) for key, value in vars(plan_for(model, 512, backend, regimes=3)).items()})
    return Status.DONE


def _doctor_target(keys: _TargetKeys) -> int:
    prepare_tpu_compiler(keys.target)

    import jax

    from precision_lab.devices.mesh import partitioner_for
    from precision_lab.devices.targets import Target, read_canaries, tpu_devices
    from precision_lab.report.terminal import print_table
    from precision_lab.studies.throughput.inspection import inspect
    from precision_lab.studies.throughput.workloads import model_of

    model, chips = model_of(keys.model, **keys.sizes), tpu_devices(keys.target)
    mesh = keys.mesh or Mesh(data=max(len(chips) // 2, 1), model=min(len(chips), 2))
    targets = {"One chip": Target(chips[0])}
    if mesh != Mesh():
        spread = Target(chips[0], partitioner=partitioner_for(chips, mesh.data, mesh.model))
        targets[f"Each chip of mesh.data={mesh.data} mesh.model={mesh.model}"] = spread
    say(f"{chips[0].device_kind}, JAX {jax.__version__}: compiled, and not run", style="bold")
    print_table(read_canaries(chips[0]))
    for title, target in targets.items():
        table = inspect(target, model, keys.regimes, keys.batch_size, keys.seq_len)
        say(f"{title}, with {keys.batch_size} windows of {keys.seq_len} tokens", style="bold")
        print_table(table, paged=False)
    _print_options(Target(chips[0]).options)
    return Status.DONE


def _print_options(options: Mapping[str, Any]) -> None:
    say("Strict compiler options:")
    print_pairs({name: _as_typed(value) for name, value in options.items()})


_VERBS: dict[str, Callable[[Sequence[str]], int]] = {
    "run": _run,
    "resume": _resume,
    "report": _report,
    "diff": _diff,
    "list": _list,
    "explain": _explain,
    "doctor": _doctor,
}
