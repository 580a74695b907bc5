"""From a job to a stored run."""

import contextlib
import importlib
import json
import logging
import os
import shlex
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from precision_lab.devices.compiler import Backend, get_backend
from precision_lab.devices.hosts import Team, already_joined, compile_alike, detect, join
from precision_lab.devices.memory import is_exhaustion
from precision_lab.devices.product_canaries import with_fast_products
from precision_lab.errors import DISK_ERRNOS, Advice, DiskFault, InputError
from precision_lab.report.watching import watched
from precision_lab.runs.interrupts import postponed, raising
from precision_lab.runs.results import Results, Run, open_run
from precision_lab.runs.store import CHECKPOINTS, CONFIG, ROLLOUTS, RunFolder, UnwrittenFolder
from precision_lab.studies.base import Context, Outcome, agree_on_inputs
from precision_lab.studies.experiments import Job, get_experiment
from precision_lab.studies.keys import PlannedConfig
from precision_lab.studies.recording import conditions, store

log = logging.getLogger(__name__)

_SIZES = ("seq_len", "batch_size", "batch_sizes", "new_tokens")
_TRAINING_PACKAGES = ("optax", "orbax-checkpoint")

_Study = Callable[[Any, Context], Outcome]


def run(experiment: str | os.PathLike[str], /, **keys: Any) -> Run | Results:
    """Runs an experiment, given by name or YAML file, stores it, and returns the stored `Run`.

    `keys` are those of the command line, as Python values. With `sweep={"seq_len": [128, 512]}` the
    result is the `Results` of all its runs. Both have `.summary` and `.table(name)`.
    """
    jobs = get_experiment(os.fspath(experiment)).jobs(keys)
    runs = tuple(map(execute, jobs))
    return Results(runs) if jobs[0].swept else runs[0]


def execute(job: Job) -> Run:
    backend, study = _backend(job), _study(job)
    with backend.team.watching():
        folder = _new_folder(job, backend)
        try:
            with folder.claimed() if job.is_resumable else contextlib.nullcontext():
                return _complete(job, study, backend, folder)
        except InputError:
            if backend.team.is_writer and not any((folder.path / kept).exists() for kept in (CHECKPOINTS, ROLLOUTS)):
                shutil.rmtree(folder.path, ignore_errors=True)  # refused, so there is nothing to keep
            raise


def resume(path: Path, keys: Mapping[str, Any] | None = None) -> Run:
    """Finishes the training run in the folder `path`. One that is finished already is returned as it is.

    `keys` may be those of `hosts` and `mesh`: a checkpoint is whole, so other devices can take it up.
    """
    if (stored := open_run(path)).manifest["status"] == "finished":
        return stored
    folder, rerun = RunFolder(path), f"`run exp={shlex.quote(str(path / CONFIG))}`"
    job, *_ = get_experiment(str(path / CONFIG)).jobs(keys or {})
    if not job.is_resumable:
        raise InputError(f"{path} is no training run, so it has no checkpoints. Start it anew with {rerun}.")
    if folder.config_sha256() != stored.manifest["config_sha256"]:
        raise InputError(f"{path / CONFIG} was edited after the run began. Undo that, or start anew with {rerun}.")
    was_native = stored.manifest["products"]["native_fp8"]
    backend, study = _backend(job, allows_native_fp8=was_native), _study(job)
    if was_native and not backend.products.native_fp8:
        raise InputError(f"This run has native FP8 products, and this device does not. Start anew with {rerun}.")
    folder = folder if backend.team.is_writer else UnwrittenFolder(path, stored.manifest)
    now = _conditions(job, backend)
    if now["regimes"] != stored.manifest["regimes"]:
        raise InputError(
            f"This version of precision_lab defines the run's regimes differently. Start anew with {rerun}."
        )
    changed = {key: value for key, value in now.items() if value != stored.manifest.get(key)}
    with backend.team.watching(), folder.claimed():
        _agree_on(job, now, backend.team)
        if changed:
            log.warning(
                "warning: these differ from when the run began, and so may its last bits: %s.", ", ".join(changed)
            )
        resumed = [*stored.manifest.get("resumed", []), changed]
        folder.update(**stored.manifest | {"status": "running", "resumed": resumed})
        return _complete(job, study, backend, folder)


def _backend(job: Job, *, allows_native_fp8: bool = True) -> Backend:
    if written := [regime.name for regime in job.config.regimes_used() if regime.as_written]:
        raise InputError(f"Regime {written[0]!r} is as_written, which only pl.compare and its like can run.")
    hosts = job.hosts  # they must meet before JAX looks for devices
    if hosts.coordinator or hosts.detect:
        team = join(hosts.coordinator, hosts.count, hosts.id) if hosts.coordinator else detect(hosts.detect)
    else:
        team = already_joined(job.config.platform, job.mesh.data * job.mesh.model)
    config = job.config
    has_fp8 = any(regime.can_use_fp8_products for regime in config.regimes_used())
    backend = with_fast_products(
        get_backend(config.platform, strict=config.strict),
        three_pass=isinstance(config, PlannedConfig) and config.three_pass,
        native_fp8=allows_native_fp8 and has_fp8 and config.native_fp8,
    )
    if team.count > 1:
        compile_alike(backend.device.platform)
    return backend.spread(job.mesh.data, job.mesh.model, team).filling(job.device_memory)


def _study(job: Job) -> _Study:
    """Imported before there is a folder, so that Ctrl-C during these seconds leaves nothing behind."""
    return importlib.import_module(f"{__package__}.studies.{job.study}.run").run


def _new_folder(job: Job, backend: Backend) -> RunFolder:
    team, now = backend.team, _conditions(job, backend)
    _agree_on(job, now, team)
    if not team.is_writer:
        name, manifest = json.loads(team.writers(""))
        return UnwrittenFolder(Path(job.config.out).expanduser() / name, manifest)
    manifest = {"study": job.study, "sweep": job.swept, **now}
    if job.view:
        manifest["view"] = job.view
    if job.swept:
        manifest["sweep_id"] = job.sweep_id
    with raising():
        folder = RunFolder.create(job.config.out, job.experiment, job.to_yaml(), manifest)
    team.writers(json.dumps([folder.path.name, folder.manifest()]))
    return folder


def _agree_on(job: Job, now: Mapping[str, Any], team: Team) -> None:
    team.agree(job.to_yaml(), "The hosts were given different keys. Only hosts.id may differ.")
    team.agree(now, "The hosts differ in their devices or in their packages' versions. Make them alike.")


def _conditions(job: Job, backend: Backend) -> dict[str, Any]:
    return conditions(job.config.regimes_used(), backend, _TRAINING_PACKAGES if job.is_resumable else ())


def _complete(job: Job, study: _Study, backend: Backend, folder: RunFolder) -> Run:
    started = time.perf_counter()
    to_finish = f"To finish this run: python -m precision_lab resume {shlex.quote(str(folder.path))}"
    if not backend.team.is_writer:  # said now, since JAX leaves no time to say it then
        way_out = to_finish if job.is_resumable else ""
        log.warning("Host 0 stores the run. If it is lost, JAX may abort this process. %s", way_out)
    try:
        with raising():
            with backend.activate(), watched(job.experiment) as progress:
                outcome = study(job.config, Context(backend, folder, progress))
            agree_on_inputs(backend, outcome.identity)
            with postponed():  # the work is done, and a second more keeps it
                store(outcome, folder, job.regime_files, seconds=round(time.perf_counter() - started, 1))
    except BaseException as error:
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        with contextlib.suppress(OSError):  # a full disk leaves it marked as running
            if folder.manifest()["status"] != "finished":
                folder.update(status=status)
        fault = _in_plain_words(error, job, backend, folder)
        if job.is_resumable and (status == "interrupted" or (folder.path / CHECKPOINTS).exists()):
            fault.add_note(Advice(to_finish))
        if fault is error:
            raise
        raise fault from error
    backend.team.wait()  # so that any host that shares the folder can read the tables
    return Run(folder.path, folder.manifest())


def _in_plain_words(error: BaseException, job: Job, backend: Backend, folder: RunFolder) -> BaseException:
    if is_exhaustion(error):  # what was counted beforehand is a lower bound
        sizes = [*_SIZES, "device_memory"] if backend.memory else _SIZES
        keys = [key for key in sizes if key in type(job.config).model_fields]
        way_out = f"Lower {' or '.join(keys)}, or free" if keys else "Free"
        return InputError(f"Memory ran out. {way_out} what other programs hold.")
    if isinstance(error, OSError) and not isinstance(error, DiskFault):
        # Within the run's own folder, even a missing file or a refused permission is no mistake in a key.
        if error.filename and Path(str(error.filename)).absolute().is_relative_to(folder.path.absolute()):
            return DiskFault(error.errno, error.strerror, error.filename)
        if error.errno in DISK_ERRNOS and not error.filename:
            error.add_note(Advice(f"The run in {folder.path} is unfinished."))
    return error
