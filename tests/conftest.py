import atexit
import contextlib
import gc
import json
import os
import shutil
from pathlib import Path

import jax
import pytest

from precision_lab.cli import main
from precision_lab.devices import compiler
from precision_lab.devices.cache_entries import write_entries_whole
from precision_lab.devices.haste import hasty_options

FIXTURES = Path(__file__).parent / "fixtures"

gc.set_threshold(100_000, 20, 100)  # as the command line does: tracing makes millions of objects that stay
atexit.register(gc.freeze)


@contextlib.contextmanager
def compiling_quickly(session):
    has_real_models = any(item.get_closest_marker("hub") for item in session.items)
    quick = {} if has_real_models or jax.default_backend() != "cpu" else hasty_options(compiler.default_device())
    strict_options = compiler.strict_options
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "strict_options", lambda device: strict_options(device) | quick)
        jax.config.update("jax_disable_most_optimizations", bool(quick))  # for the references that run eagerly
        yield strict_options
        jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="module")
def quick_compilation(request):
    """Adds options under which a tiny model compiles several times faster. The canaries still run.

    It is for tests of studies. Those of arithmetic, and of real models, compile as users do.
    It lasts to the end of the module, and yields the function that it has replaced.
    """
    with compiling_quickly(request.session) as replaced:
        yield replaced


@pytest.fixture
def quick_compilation_here(request):
    """The same for one test, in a module whose other tests are of arithmetic."""
    with compiling_quickly(request.session):
        yield


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """Tests share their compiled programs, and the processes that they start stay out of the user's own cache.

    All workers use one folder. PRECISION_LAB_TEST_CACHE names one that outlasts the session.
    """
    temporary = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        temporary = temporary.parent
    jax.config.update("jax_compilation_cache_dir", os.environ.get("PRECISION_LAB_TEST_CACHE", f"{temporary}/shared"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    write_entries_whole()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
        yield


@pytest.fixture(autouse=True)
def no_progress_lines(monkeypatch):
    """What a test finds on standard error must not hang on how long it took."""
    monkeypatch.setattr("precision_lab.report.watching.pause_after", lambda seconds: None)


@pytest.fixture(scope="session")
def copy_checkpoint(tmp_path_factory):
    """Makes a private copy of a fixture, with a tokenizer, and with `config` changed."""

    def copy(name="llama", **config):
        folder = tmp_path_factory.mktemp("checkpoint") / name
        shutil.copytree(FIXTURES / name, folder)
        shutil.copy(FIXTURES / "tokenizer.json", folder)
        file = folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | config))
        return folder

    return copy


@pytest.fixture(scope="session")
def tiny(copy_checkpoint):
    """A three-layer Llama with random weights and a token for each byte. Do not change it."""
    return copy_checkpoint()


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty folder, and returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*words):
        status = main(list(map(str, words)))
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def refusal(cli, tmp_path):
    """Runs a command that must be refused, and returns the message."""

    def run(*words):
        status, printed = cli(*words)
        assert status == 2
        assert printed.count("\n") == 1
        assert not list(tmp_path.rglob("manifest.json"))
        return printed

    return run
