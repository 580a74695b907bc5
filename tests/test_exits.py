"""Real processes, with real pipes, signals and failing writes."""

import contextlib
import errno
import json
import os
import re
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import precision_lab as pl
from precision_lab.exits import Status
from precision_lab.runs.interrupts import Terminated, raising
from precision_lab.studies.formats import run as formats

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, RLIMIT_FSIZE and POSIX signals")

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/fixtures/format_1/finished"
COMPILING = "run exp=accumulation lengths=4 trials=2 accumulators=fp32 strict=false"
NO_CORE = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"

# `python -m precision_lab`, after some code of the test's own.
PROGRAM = """
import os, resource, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # pytest may be a shell's background job
{}
runpy.run_module("precision_lab", run_name="__main__")
"""


def limit(size):
    return f"resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"


def on_import(module, action):
    return f"sys.addaudithook(lambda event, args: event == 'import' and args[0] == {module!r} and {action})"


@pytest.fixture
def command(tmp_path):
    """Runs the command line as a process in an empty folder, with its own compilation cache."""
    unset = ("JAX_COMPILATION_CACHE_DIR", "PYTHONUNBUFFERED")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    environment |= {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(tmp_path / "cache"), "COLUMNS": "200"}

    def run(words, before="", **streams):
        # -B, since under a limit on files' size Python would store cut bytecode.
        program = [sys.executable, "-B", "-c", PROGRAM.format(before), *words.split()]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        ended = subprocess.run(program, cwd=tmp_path, env=environment, text=True, **streams)
        if ended.stderr:  # a busy machine is slow enough to log its progress
            ended.stderr = re.sub(r"(?m)^\w+: [\d:]+ elapsed.*\n", "", ended.stderr)
        return ended

    return run


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def statuses(folder):
    return [json.loads(file.read_text())["status"] for file in folder.rglob("manifest.json")]


@pytest.mark.slow
def test_a_sweep_into_a_closed_pipe_stores_all_its_runs(command, closed_pipe, tmp_path):
    ended = command("run exp=formats sweep.values=[1,2,3]", stdout=closed_pipe)
    assert (ended.returncode, statuses(tmp_path)) == (141, ["finished"] * 3)
    assert re.fullmatch("warning: Not all was printed to standard output.*\n", ended.stderr)


@pytest.mark.parametrize("words", ["--help", "--version", "list", "list bf16"])
@pytest.mark.slow
def test_any_verb_may_lose_both_its_streams(words, command, closed_pipe):
    assert command(words, stdout=closed_pipe, stderr=closed_pipe).returncode == 141


@pytest.mark.slow
def test_a_closed_pipe_hides_no_other_status(command, closed_pipe, tmp_path):
    assert command("rnu", stderr=closed_pipe).returncode == 2
    manifest = json.loads((STORED / "manifest.json").read_text()) | {"gate_tripped": True}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert command("resume .", stdout=closed_pipe).returncode == 1


def test_output_to_a_full_disk(command):
    with Path("/dev/full").open("w") as full:
        ended = command("list", stdout=full)
    assert (ended.returncode, ended.stderr.count("\n")) == (4, 1)
    assert "standard output: No space left on device" in ended.stderr


@pytest.mark.heavy
def test_a_process_that_was_given_no_streams():
    script = '"$0" -m precision_lab list >&- 2>&-; echo $?; "$0" -m precision_lab rnu >&- 2>&-; echo $?'
    assert subprocess.check_output(["sh", "-c", script, sys.executable], cwd=ROOT).split() == [b"0", b"2"]


@pytest.mark.slow
def test_results_that_cannot_be_stored_are_printed_and_the_file_is_named(command, tmp_path):
    ended = command("run exp=formats values=0.5", f"{limit(4000)}; os.environ['JAX_ENABLE_COMPILATION_CACHE'] = '0'")
    assert (ended.returncode, statuses(tmp_path)) == (4, ["failed"])
    assert re.fullmatch(r"error: The disk failed at results/\S+/summary.parquet: File too large.\n", ended.stderr)
    assert ended.stdout.startswith("0.5 is exact in fp32")
    assert sorted(file.name for file in tmp_path.glob("results/*/*")) == ["config.yaml", "manifest.json"]


@pytest.mark.heavy
def test_a_page_that_cannot_be_written_leaves_the_earlier_one(command, cli, tmp_path):
    assert cli("run", "exp=formats")[0] == 0
    (run,) = Path("results").iterdir()
    assert cli("report", run)[0] == 0
    earlier = {file: file.read_bytes() for file in tmp_path.glob("*report*")}
    ended = command(f"report {run}", limit(4000))
    assert (ended.returncode, ended.stderr) == (4, "error: The disk failed at report.html: File too large.\n")
    assert {file: file.read_bytes() for file in tmp_path.glob("*report*")} == earlier


@pytest.mark.slow
def test_neither_a_full_disk_nor_a_kill_leaves_a_cut_cache_entry(command, tmp_path):
    def entries():
        return [file.read_bytes() for file in tmp_path.glob("cache/precision_lab/*/*-cache")]

    ended = command(COMPILING, limit(500))
    assert (ended.returncode, list(tmp_path.glob("cache/*/*/*")), list(tmp_path.glob("results/*"))) == (4, [], [])
    warning, error = ended.stderr.splitlines()
    assert f"compilation cache {tmp_path}/cache/precision_lab" in warning and "File too large" in warning
    assert error.startswith("error: The disk failed at results/")

    killed = command(COMPILING, f"{limit(500)}; {NO_CORE}; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)")
    (cut,) = tmp_path.glob("cache/*/*/*")
    assert (killed.returncode, cut.stat().st_size, entries()) == (-signal.SIGXFSZ, 500, [])

    assert command(COMPILING).stderr == ""
    assert entries() and all(map(decompress, entries()))


def decompress(entry):
    if not entry.startswith(b"\x28\xb5\x2f\xfd"):
        return zlib.decompress(entry)
    return pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "zstandard").decompress(entry)


@pytest.mark.parametrize(
    ("module", "number"),
    [("precision_lab.runs.interrupts", signal.SIGINT), ("pydantic", signal.SIGTERM), ("flax", signal.SIGINT)],
)
@pytest.mark.slow
def test_a_signal_during_the_imports(module, number, command, tmp_path):
    ended = command("run exp=train", on_import(module, f"os.kill(os.getpid(), {number:d})"))
    assert (ended.returncode, ended.stderr, statuses(tmp_path)) == (128 + number, "Interrupted.\n", [])


def disguise(number):
    try:
        signal.raise_signal(number)
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None  # as pybind11 does


def swallow(number):
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(number)


def drop(number):
    class Finalised:
        def __del__(self):
            signal.raise_signal(number)

    Finalised()
    subprocess.run([sys.executable, "-c", "import time; time.sleep(1)"])  # work, during which the signal comes again


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mishandle", [disguise, swallow, drop])
def test_a_signal_gets_through_code_that_mishandles_it(mishandle):
    with pytest.raises(Terminated), raising():
        mishandle(signal.SIGTERM)


@pytest.mark.parametrize(
    ("number", "is_inside", "status"),
    [(errno.ENOSPC, True, 4), (errno.EACCES, True, 4), (errno.EIO, False, 4), (errno.ENOENT, False, 2)],
)
def test_an_oserror_is_the_disks_or_the_users(number, is_inside, status, cli, monkeypatch):
    def fail(config, context):
        folder = context.folder.path.absolute() if is_inside else Path("elsewhere")
        raise OSError(number, os.strerror(number), str(folder / "RESOURCE_EXHAUSTED"))

    monkeypatch.setattr(formats, "run", fail)
    found, printed = cli("run", "exp=formats")
    assert (found, printed.count("\n")) == (status, 1)
    assert os.strerror(number) in printed and "/RESOURCE_EXHAUSTED" in printed


@pytest.mark.parametrize(("crash", "name"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: sys.exit(1), "SystemExit")])
def test_a_crash_is_no_tripped_gate(crash, name, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "run", lambda config, context: crash())
    status, printed = cli("run", "exp=formats")
    assert (status, statuses(tmp_path)) == (70, ["failed"])
    assert "Traceback" in printed and name in printed


def test_a_broken_installation_is_no_tripped_gate(command):
    ended = command("list", "sys.modules['pydantic'] = None")
    assert ended.returncode == 70 and "ModuleNotFoundError" in ended.stderr


def test_from_python_a_disk_fault_is_an_oserror_with_its_path(tmp_path, monkeypatch):
    run = formats.run

    def lose_the_folder(config, context):
        context.folder.path.rename(tmp_path / "gone")
        return run(config, context)

    monkeypatch.setattr(formats, "run", lose_the_folder)
    with pytest.raises(OSError, match=r"manifest\.json'$") as raised:
        pl.run("formats", out=tmp_path)
    assert raised.value.findings  # the work was done, and its answer is not lost


def test_the_manual_lists_every_status():
    cells = re.findall(r"^\| ([\d, ]+) \|", (ROOT / "docs/ci.md").read_text(), re.MULTILINE)
    assert sorted(map(int, ",".join(cells).split(","))) == list(Status)
