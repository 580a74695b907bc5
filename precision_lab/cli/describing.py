"""The verbs that say what there is: `list`, `explain` and `doctor`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from precision_lab.data.sizes import WINDOW_TOKENS
from precision_lab.devices.offline import prepare_tpu_compiler
from precision_lab.errors import unknown
from precision_lab.exits import Status
from precision_lab.numerics.formats import BY_NAME
from precision_lab.numerics.presets import get_regime, presets
from precision_lab.records import Record, validate
from precision_lab.report.lines import print_pairs, say
from precision_lab.studies.experiments import (
    Experiment,
    as_typed,
    get_experiment,
    list_experiments,
    nest,
    parse_overrides,
)
from precision_lab.studies.keys import Location, Mesh, Platform, Regimes, Size
from precision_lab.studies.throughput.keys import Shape
from precision_lab.yaml_files import names_yaml_file, read_mapping


def list_verb(words: Sequence[str]) -> int:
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
            say(f"# {regime.describe(training=True)}\n{regime.to_yaml().rstrip()}")
        else:
            raise unknown("experiment or regime", word, [*experiments, *presets()])
    return Status.DONE


def _print_keys(experiment: Experiment) -> None:
    jobs = experiment.jobs({})
    values = jobs[0].config.model_dump(mode="json") | {"hosts": jobs[0].hosts.model_dump()}
    say(f"{experiment.name}: {experiment.description}\n")
    fields = experiment.config_class.model_fields
    pairs = {key: f"{as_typed(values[key])}\n  {field.description}" for key, field in reversed(fields.items())}
    print_pairs(pairs | {f"sweep.{key}": json.dumps([job.swept[key] for job in jobs]) for key in jobs[0].swept})


class _ExplainKeys(Record):
    regime: Any
    model: Location = pydantic.Field(default_factory=lambda: get_experiment("kl_vs_fp32").keys["model"])


def explain_verb(words: Sequence[str]) -> int:
    keys = validate(_ExplainKeys, parse_overrides(words))
    regime = get_regime(keys.regime)

    from precision_lab.devices.cache_entries import write_entries_whole
    from precision_lab.questions.explanation import explain_model
    from precision_lab.report.terminal import print_table

    write_entries_whole()
    say(f"{regime.name}: {regime.describe(training=False)}")
    print_table(explain_model(keys.model, regime), justify="left", paged=False)
    return Status.DONE


class _DoctorKeys(Record):
    platform: Platform = None
    model: Location | None = None
    device_memory: Size | None = None


class _TargetKeys(Shape):
    target: str
    regimes: Regimes = pydantic.Field(default=("bf16", "fp16", "device_default"), validate_default=True)
    mesh: Mesh | None = None


def doctor_verb(words: Sequence[str]) -> int:
    if "target" in (overrides := parse_overrides(words)):
        return _doctor_target(validate(_TargetKeys, nest(overrides)))
    keys = validate(_DoctorKeys, overrides)

    import jax

    from precision_lab.devices.cache_entries import write_entries_whole
    from precision_lab.devices.compiler import get_backend
    from precision_lab.devices.doctor import examine, examine_products
    from precision_lab.models.loader import open_blueprint
    from precision_lab.report.terminal import print_table
    from precision_lab.streaming.plan import WEIGHTS_SHARE, plan_for

    write_entries_whole()
    backend = get_backend(keys.platform).filling(keys.device_memory)
    model = open_blueprint(keys.model).architecture() if keys.model else None
    say(f"{backend.device.device_kind}, JAX {jax.__version__}", style="bold")
    print_table(examine(backend))
    print_pairs(examine_products(backend))
    _print_options(backend.options)
    if backend.memory:
        say(f"Weights that are stored in up to {WEIGHTS_SHARE * backend.memory / 1e9:.3g} GB stay on the device.")
    if model:
        say(f"The plan for three regimes and windows of {WINDOW_TOKENS} tokens:")
        plan = plan_for(model, WINDOW_TOKENS, backend, regimes=3)
        print_pairs({key: as_typed(value) for key, value in vars(plan).items()})
    return Status.DONE


def _doctor_target(keys: _TargetKeys) -> int:
    prepare_tpu_compiler(keys.target)

    import jax

    from precision_lab.devices.cache_entries import write_entries_whole
    from precision_lab.devices.mesh import partitioner_for
    from precision_lab.devices.targets import Target, read_canaries, tpu_devices
    from precision_lab.report.terminal import print_table
    from precision_lab.report.watching import logged
    from precision_lab.studies.throughput.inspection import inspect
    from precision_lab.studies.throughput.workloads import model_of

    write_entries_whole()
    model, chips = model_of(keys.model, keys.batch_size, **keys.sizes), tpu_devices(keys.target)
    mesh = keys.mesh or Mesh(data=max(len(chips) // 2, 1), model=min(len(chips), 2))
    targets = {"One chip": Target(chips[0])}
    if mesh != Mesh():
        spread = Target(chips[0], partitioner=partitioner_for(chips, mesh.data, mesh.model))
        targets[f"Each chip of mesh.data={mesh.data} mesh.model={mesh.model}"] = spread
    say(f"{chips[0].device_kind}, JAX {jax.__version__}: compiled, and not run", style="bold")
    print_table(read_canaries(chips[0]))
    for title, target in targets.items():
        with logged("doctor"):
            table = inspect(target, model, keys.regimes, keys.batch_size, keys.seq_len)
        say(f"{title}, with {keys.batch_size} windows of {keys.seq_len} tokens", style="bold")
        print_table(table, paged=False)
    _print_options(Target(chips[0]).options)
    return Status.DONE


def _print_options(options: Mapping[str, Any]) -> None:
    say("Strict compiler options:")
    print_pairs({name: as_typed(value) for name, value in options.items()})
