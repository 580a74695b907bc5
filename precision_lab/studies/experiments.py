"""Experiments: YAML files that name a study and set its keys, with overrides and sweeps on top."""

import importlib
import itertools
import json
import math
import os
import pkgutil
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from precision_lab.errors import InputError, unknown
from precision_lab.numerics.presets import abridge, get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.records import comma_listed, refuse_split_number, validate
from precision_lab.runs.migration import upgraded_keys
from precision_lab.studies.keys import Hosts, Mesh, PlannedConfig, SpreadConfig, StudyConfig
from precision_lab.studies.train.keys import TrainingConfig
from precision_lab.yaml_files import dump_yaml, names_yaml_file, parse_yaml, read_mapping

if TYPE_CHECKING:
    from precision_lab.report.gallery import Chart

MAX_SWEEP = 256

_MESH_KEYS = ("mesh.data", "mesh.model")
_BARE_ITEM = re.compile(r"(?![\d.]+$)[\w./~@+-]+")  # a name or a path that can stand between commas
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Job:
    """One run to be made."""

    experiment: str
    study: str
    config: StudyConfig
    swept: Mapping[str, Any] = field(default_factory=dict)
    sweep_id: str = field(default="", compare=False)  # the same for all the runs of one command
    regime_files: Mapping[Regime, str] = field(default_factory=dict, compare=False)  # as the user named them

    @property
    def is_resumable(self) -> bool:
        return isinstance(self.config, TrainingConfig)

    @property
    def view(self) -> str | None:
        """Of a study whose result can be read in several ways."""
        return getattr(self.config, "view", None)

    @property
    def mesh(self) -> Mesh:
        return self.config.mesh if isinstance(self.config, SpreadConfig) else Mesh()

    @property
    def device_memory(self) -> int | None:
        return self.config.device_memory if isinstance(self.config, PlannedConfig) else None

    @property
    def hosts(self) -> Hosts:
        return self.config.hosts if isinstance(self.config, SpreadConfig) else Hosts()

    def to_yaml(self) -> str:
        return dump_yaml({"experiment": self.experiment, "study": self.study, **self.config.model_dump(mode="json")})


@dataclass(frozen=True)
class Experiment:
    name: str
    description: str
    study: str
    keys: Mapping[str, Any]

    @property
    def config_class(self) -> type[StudyConfig]:
        return importlib.import_module(f"{__package__}.{self.study}.keys").Config

    def jobs(self, overrides: Mapping[str, Any]) -> list[Job]:
        """One job, or one for each combination of swept values. All are validated before any runs."""
        base, given = _flatten(self.keys), _flatten(overrides)
        # A key that the caller sets is no longer swept by the file.
        keys = {key: value for key, value in base.items() if key.removeprefix("sweep.") not in given} | given
        sweeps = {key.removeprefix("sweep."): keys.pop(key) for key in list(keys) if key.startswith("sweep.")}
        if not issubclass(self.config_class, SpreadConfig):
            # `mesh.data=1` asks for nothing, so one command line can serve every experiment.
            keys = {key: value for key, value in keys.items() if not (key in _MESH_KEYS and str(value) == "1")}
            if spread := [key for key in (*keys, *sweeps) if key.startswith(("mesh.", "hosts."))]:
                raise InputError(f"{self.name} runs on one device. Leave {spread[0]} out.")
        for key, values in sweeps.items():
            if key.startswith("hosts"):
                raise InputError("The hosts meet once for all the runs of a sweep, so their keys cannot be swept.")
            if not isinstance(values, list | tuple | range) or not values:
                raise InputError(f"sweep.{key} needs a list of values, as in sweep.{key}=[a,b].")
            refuse_split_number(values)
            if key in given:
                raise InputError(f"{key} is both set and swept. Leave one out.")
        if (size := math.prod(map(len, sweeps.values()))) > MAX_SWEEP:
            raise InputError(f"This sweep has {size:,} runs, and the limit is {MAX_SWEEP}. Split it.")

        jobs: list[Job] = []
        sweep_id = secrets.token_hex(4)
        for values in itertools.product(*sweeps.values()):
            typed = nest(keys | dict(zip(sweeps, values, strict=True)))
            config = validate(self.config_class, typed)
            resolved = _flatten(config.model_dump(mode="json"))
            swept = {key: resolved.get(key) for key in sweeps}
            if all(job.swept != swept for job in jobs):  # as in any other list, a value counts once
                jobs.append(Job(self.name, self.study, config, swept, sweep_id, _regime_files(typed)))
        return jobs


def get_experiment(spec: str) -> Experiment:
    """The experiment of that name, the one in that YAML file, or the study of that name with its defaults."""
    if names_yaml_file(spec):
        return _read(Path(spec))
    files = _experiment_files()
    if (name := spec.strip().lower()) in files:
        return _read(files[name])
    if name not in list_studies():
        raise unknown("experiment", spec, files)
    return Experiment(name, str(importlib.import_module(f"{__package__}.{name}").__doc__), name, {})


def list_experiments() -> list[Experiment]:
    return [_read(path) for path in _experiment_files().values()]


def list_studies() -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.ispkg]


def charts_of(study: str) -> Sequence["Chart"]:
    """There are none for a study that this version does not know."""
    if study == "parity":
        return importlib.import_module(f"{__package__}.parity_figures").CHARTS
    module = f"{__package__}.{study}.figures"
    return importlib.import_module(module).CHARTS if study in list_studies() and find_spec(module) else []


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """Reads `key=value` words. A value is text, unless it is `null` or stands in brackets or braces."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lower()
        if not equals or not key or key.startswith("-"):
            shown = re.sub(r"(://|=).*", r"\1…", word, flags=re.DOTALL)  # the rest may be a password or a key
            raise InputError(f"Expected key=value, not {shown!r}. A list or path with spaces needs quotes.")
        if key in overrides:
            raise InputError(f"{key} is given twice. For one run with each value, use sweep.{key}=[a,b].")
        is_yaml = value == "null" or (value.startswith(("[", "{")) and not Path(value[:255]).exists())
        overrides[key] = parse_yaml(value, key) if is_yaml else value
    return overrides


def as_typed(value: Any) -> str:
    """What to type after `key=` for this value."""
    if isinstance(value, Regime):
        value = abridge(value)
    elif isinstance(value, list | tuple):
        value = [abridge(item) if isinstance(item, Regime) else item for item in value]
        if value and all(isinstance(item, str) and _BARE_ITEM.fullmatch(item) for item in value):
            return ",".join(value)
        if all(isinstance(item, int | float) for item in value):  # without brackets, 128,512 could be one number
            return f"[{','.join(map(str, value))}]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _regime_files(keys: Mapping[str, Any]) -> dict[Regime, str]:
    """Of keys that are known to be sound."""
    specs = [*comma_listed(keys.get("regimes")), keys.get("base"), keys.get("sampler")]
    specs += [each.get("regime") for each in comma_listed(keys.get("candidates")) if isinstance(each, dict)]
    paths = [os.fspath(spec) for spec in specs if isinstance(spec, str | os.PathLike)]
    return {get_regime(path): path for path in paths if names_yaml_file(path)}


def _experiment_files() -> dict[str, Path]:
    """Those shipped with the package, overlaid by a checkout's own if the current folder is one."""
    shipped = _PACKAGE / "experiments" if (_PACKAGE / "experiments").is_dir() else _PACKAGE.parent / "experiments"
    folders = [shipped, Path("experiments")] if Path(_PACKAGE.name).is_dir() else [shipped]
    return {path.stem.lower(): path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def _read(path: Path) -> Experiment:
    keys = upgraded_keys(read_mapping(path))
    studies = list_studies()
    if "study" not in keys:
        raise InputError(f"{path} needs a line such as `study: kl_vs_fp32`. The studies are: {', '.join(studies)}.")
    if (study := str(keys.pop("study")).strip().lower()) not in studies:
        raise unknown("study", study, studies)
    return Experiment(str(keys.pop("experiment", path.stem)), str(keys.pop("description", "")), study, keys)


def _flatten(keys: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in keys.items():
        if isinstance(value, dict) and key.lower() not in ("regimes", "base", "sampler", "candidates"):  # one item
            flat |= _flatten(value, f"{prefix}{key.lower()}.")
        else:
            flat[prefix + key.lower()] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for dotted, value in flat.items():
        *parents, key = dotted.split(".")
        level = nested
        for parent in parents:
            if not isinstance(level := level.setdefault(parent, {}), dict):
                raise InputError(f"Unknown key {dotted!r}: {parent} has no parts.")
        level[key] = value
    return nested
