"""Two real processes with a CPU device each, which meet on the loopback interface."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import precision_lab as pl
from precision_lab.devices.compiler import default_device
from precision_lab.devices.haste import hasty_options

pytestmark = [pytest.mark.many_devices, pytest.mark.usefixtures("quick_compilation")]

ROOT = Path(__file__).parents[2]

# The task has batch norm and dropout, and the loss scale both falls and grows.
TRAINING = {
    "task": "tests.studies.toy_tasks:noisy",
    "regimes": [{"name": "scaled", "base": "fp16", "loss_scale": {"initial": 2**17, "period": 3}}],
    "seeds": [0],
    "steps": 12,
    "learning_rate": 0.01,
    "batch_size": 4,
    "checkpoint_every": 2,
    "stats_every": 100,
}

# The command line, but for a signal that it sends itself before that step of `scaled` is dispatched.
HOST = """
import signal, sys
from precision_lab import cli
from precision_lab.training.loop import Trainer

advance, (step, number) = Trainer.advance, map(int, sys.argv[1].split())

def signalling(self, regime, seed, state, trial, count):
    if regime.name == "scaled" and 0 < step - len(trial.steps) <= count:
        signal.raise_signal(number)
    return advance(self, regime, seed, state, trial, count)

Trainer.advance = signalling
sys.exit(cli.main(sys.argv[2:]))
"""


def by_keys(port, number):
    """How a host meets the other: its program, its keys and its variables."""
    return ["-m", "precision_lab"], [f"hosts.coordinator=127.0.0.1:{port}", "hosts.count=2", f"hosts.id={number}"], {}


def by_slurm(port, number):
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    return ["-m", "precision_lab"], ["hosts.detect=slurm"], job | on_loopback(port) | {"SLURM_PROCID": str(number)}


def by_open_mpi(port, number):
    """The hosts' call stacks differ, and only the first has a cache. On JAX 0.12 either could make them hang."""
    program = ["-c", HOST, "0 0"] if number else ["-m", "precision_lab"]
    job = {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1", "OMPI_COMM_WORLD_SIZE": "2"}
    job |= {"OMPI_COMM_WORLD_RANK": str(number), "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
    cache = {"JAX_ENABLE_COMPILATION_CACHE": str(number == 0)}
    return program, ["hosts.detect=ompi"], job | on_loopback(port) | cache


def on_loopback(port):
    return {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}


def by_the_caller(port, number):
    code = f"""
import sys, jax
from precision_lab import cli
at = "127.0.0.1:{port}"
jax.distributed.initialize(at, 2, {number}, cluster_detection_method="deactivate", coordinator_bind_address=at)
sys.exit(cli.main(sys.argv[1:]))"""
    return ["-c", code], [], {}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Runs a command on two hosts, and returns their statuses and all that each printed."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(ROOT)}
    environment |= {"JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("cache")), "COLUMNS": "200"}
    environment |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    quick = hasty_options(default_device())  # as this process compiles, whose results are held against theirs
    environment |= {"XLA_FLAGS": " ".join(f"--{name}={json.dumps(value)}" for name, value in quick.items())}

    def run(*words, folders, signals=(None, None), meeting=by_keys):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        with contextlib.ExitStack() as stack:
            hosts = []
            for number, (folder, own) in enumerate(zip(folders, signals, strict=True)):
                program, keys, variables = meeting(port, number)
                program = ["-c", HOST, f"{own[0]} {own[1]:d}"] if own else program
                command = [sys.executable, *program, *map(str, words), *keys]
                output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
                hosts.append(subprocess.Popen(command, cwd=folder, env=environment | variables, **output))
                stack.callback(hosts[-1].kill)
            printed = [host.communicate(timeout=150)[0] for host in hosts]  # against a hang, not for speed
        return [host.returncode for host in hosts], printed

    return run


@pytest.fixture
def apart(tmp_path):
    """A folder for each host, as if they shared no disk."""
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    return folders


@pytest.mark.parametrize(("meeting", "memory"), [(by_slurm, "80GB"), (by_the_caller, "null")])
def test_two_hosts_evaluate_as_one_does_and_one_of_them_writes(meeting, memory, pair, apart, tiny, tmp_path):
    keys = {"model": tiny, "regimes": "fp16", "seq_len": 16, "max_tokens": 139}
    words = [f"{key}={value}" for key, value in keys.items()]
    words += ["mesh.model=2", f"device_memory={memory}"]
    statuses, printed = pair("run", "exp=kl_vs_fp32", *words, folders=apart, meeting=meeting)
    assert (statuses, ["Stored in" in text for text in printed]) == ([0, 0], [True, False]), printed
    assert not list(apart[1].iterdir())

    (together,), alone = pl.load_results(apart[0]), pl.run("kl_vs_fp32", **keys, out=tmp_path / "alone")
    assert together.summary.perplexity[0] == pytest.approx(alone.summary.perplexity[0], rel=1e-5)
    assert alone.summary.kl_mean_low[1] < together.summary.kl_mean[1] < alone.summary.kl_mean_high[1]
    assert together.manifest["mesh"] == {"data": 1, "model": 2, "hosts": 2}
    for name in ("manifest.json", "config.yaml", "report.html"):
        assert "127.0.0.1" not in (together.path / name).read_text("utf-8")


def test_hosts_that_were_given_different_keys_are_refused(pair, apart):
    for folder, steps in zip(apart, (1, 2), strict=True):
        (folder / "toy.yaml").write_text(json.dumps({"study": "train", **TRAINING, "regimes": "fp32", "steps": steps}))
    statuses, printed = pair("run", "exp=toy.yaml", "mesh.data=2", folders=apart, meeting=by_open_mpi)
    assert (statuses, ["different keys" in text for text in printed]) == ([2, 2], [True, True]), printed


def test_training_outlives_the_loss_of_either_host(pair, tmp_path):
    (tmp_path / "toy.yaml").write_text(json.dumps({"study": "train", **TRAINING}))
    shared = [tmp_path, tmp_path]

    def latest():
        return max(int(path.name) for path in folder.glob("checkpoints/scaled-seed0/*") if path.name.isdigit())

    statuses, printed = pair("run", "exp=toy.yaml", "mesh.data=2", folders=shared, signals=[None, (4, signal.SIGKILL)])
    (folder,) = (tmp_path / "results").iterdir()
    assert (statuses, latest()) == ([3, -signal.SIGKILL], 2), printed
    assert "Another host has stopped" in printed[0] and "precision_lab resume" in printed[0]

    statuses, printed = pair("resume", folder, folders=shared, signals=[(6, signal.SIGKILL), None])
    # Whichever notices first ends the other host: its next exchange, or JAX's watch on the coordinator.
    messages = {3: "Another host has stopped", -signal.SIGABRT: "distributed service detected fatal errors"}
    assert (statuses[0], statuses[1] in messages, latest()) == (-signal.SIGKILL, True, 4), printed
    assert messages[statuses[1]] in printed[1] and "precision_lab resume" in printed[1]

    statuses, printed = pair("resume", folder, folders=shared, signals=[None, (5, signal.SIGTERM)])
    assert (statuses, latest()) == ([3, 143], 5), printed

    assert pair("resume", folder, folders=shared)[0] == [0, 0]
    (together,) = pl.load_results(folder)
    one_process = pl.run(tmp_path / "toy.yaml", mesh={"data": 2}, out=tmp_path / "whole")
    for name in one_process.tables:  # two devices add up alike, in one process or in two
        assert together.table(name).equals(one_process.table(name)), name

    steps, alone = together.table("steps"), pl.run(tmp_path / "toy.yaml", out=tmp_path / "alone").table("steps")
    assert steps.skipped.any() and steps.skipped.equals(alone.skipped)
    np.testing.assert_allclose(steps.loss[steps.regime == "fp32"], alone.loss[alone.regime == "fp32"], rtol=1e-5)
