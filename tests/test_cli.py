import os
import subprocess
import sys
from pathlib import Path

import pytest

import precision_lab as pl
from precision_lab.studies.experiments import as_typed, get_experiment, list_experiments, parse_overrides

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.usefixtures("quick_compilation")


def jobs(*words):
    return get_experiment("kl_vs_fp32").jobs(parse_overrides(words))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rnu", "Did you mean 'run'"),
        ("run", "Name an experiment"),
        ("run exp=kl_vs_fp23", "Did you mean 'kl_vs_fp32'"),
        ("run exp=kl_vs_fp32 seqlen=8", "Did you mean 'seq_len'"),
        ("run exp=kl_vs_fp32 sweep.seqlen=[8]", "Did you mean 'seq_len'"),
        ("run exp=kl_vs_fp32 regimes=[bf16_niave]", "Did you mean 'bf16_naive'"),
        ("run exp=kl_vs_fp32 regimes=[half]", "bf16 on a TPU"),
        ("run exp=kl_vs_fp32 regimes=[p=f32,c=f16]", "needs quotes"),
        ("run exp=kl_vs_fp32 regimes=[bf16, fp16]", "regimes: expected"),
        ("run exp=kl_vs_fp32 seq_len=0", "seq_len"),
        ("run exp=kl_vs_fp32 max_tokens=10.000", "max_tokens: 10.000 is ambiguous. Write a whole number without"),
        ("run exp=kl_vs_fp32 seq_len=1,024", "as in 1024"),
        ("run exp=kl_vs_fp32 sweep.max_tokens=[2.000]", "2.000 is ambiguous"),
        ("run exp=kl_vs_fp32 sweep.seq_len=[2,048]", "2,048 is ambiguous"),
        ("run exp=kl_vs_fp32 mesh.data=1.000", "1.000 is ambiguous"),
        ("run exp=train seeds=0,1.000", "1.000 is ambiguous"),
        ("run exp=train seeds=[1,000]", "1,000 is ambiguous"),
        ("run exp=grad_underflow loss_scales=1,024", "1,024 is ambiguous"),
        ("run exp=kl_vs_fp32 seq_len=8 seq_len=9", "given twice"),
        ("run exp=kl_vs_fp32 --seq_len 8", "Expected key=value"),
        ("run exp=kl_vs_fp32 encoding=utf-9", "Unknown encoding"),
        ("run exp=kl_vs_fp32 sweep.seq_len=8", "needs a list"),
        ("run exp=nowhere.yaml", "Cannot read nowhere.yaml"),
        ("list fp61", "Did you mean 'fp"),
    ],
)
def test_bad_input_gets_a_short_message(words, message, refusal):
    assert message in refusal(*words.split())


def test_an_empty_text_is_refused(tiny, refusal, tmp_path):
    (tmp_path / "empty.txt").write_text(" \n")
    assert "empty.txt is empty" in refusal("run", "exp=kl_vs_fp32", f"model={tiny}", "text=empty.txt")


def test_a_misspelt_scope_gets_a_suggestion(tiny, refusal, tmp_path):
    (tmp_path / "mine.yaml").write_text("base: fp16\nrules: [{scope: 'layers.*.atention', format: fp32}]")
    message = refusal("run", "exp=kl_vs_fp32", f"model={tiny}", "regimes=[mine.yaml]")
    assert "Did you mean 'layers.*.attention'" in message


def test_an_absent_platform_is_no_fallback(refusal, monkeypatch):
    def no_backend(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr("jax.local_devices", no_backend)
    assert "JAX finds no gpu" in refusal("run", "exp=kl_vs_fp32", "platform=GPU")


@pytest.mark.parametrize("text", ["007", "no", "1.10", "${a}", "???", "a: b #c", "=1+1", "~/é f"])
def test_text_stays_text_through_a_stored_config(text, tmp_path):
    (job,) = jobs(f"text={text}", "max_tokens=1e3", 'regimes=[bf16,"p=f32,c=f16"]')
    (tmp_path / "config.yaml").write_text(job.to_yaml(), "utf-8")
    assert (job.config.text, job.config.max_tokens) == (text, 1000)
    assert get_experiment(str(tmp_path / "config.yaml")).jobs({}) == [job]


def test_numbers_that_are_not_ambiguous_are_read():
    keys = parse_overrides(["max_tokens=10_000", "seq_len=64.0", "batch_sizes=8,128", "text=10.000"])
    config = get_experiment("greedy_divergence").jobs(keys)[0].config
    assert (config.max_tokens, config.seq_len, config.batch_sizes, config.text) == (10_000, 64, (8, 128), "10.000")


def test_a_regimes_whole_numbers_are_not_guessed_either():
    with pytest.raises(pl.InputError, match=r"period: 2\.000 is ambiguous"):
        pl.get_regime({"base": "fp16", "loss_scale": {"kind": "dynamic", "period": "2.000"}})


@pytest.mark.parametrize(
    ("typed", "names"),
    [("bf16,my.yaml", "bf16 my"), ("my.yaml, bf16", "my bf16"), ("my.yaml,b.yml", "my b"), ("a,b.yml", "a,b")],
)
def test_regime_files_and_presets_mix_in_any_order(typed, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("my.yaml", "b.yml", "a,b.yml"):
        (tmp_path / name).write_text("base: fp16")
    assert [regime.name for regime in jobs(f"regimes={typed}")[0].config.regimes] == ["fp32", *names.split()]


def test_sweeps_multiply():
    swept = [tuple(job.swept.values()) for job in jobs("sweep.seq_len=[8,16]", "sweep.regimes=[bf16,[fp16]]")]
    assert swept == [(n, ["fp32", regime]) for n in (8, 16) for regime in ("bf16", "fp16")]
    with pytest.raises(pl.InputError, match="limit is 256"):
        get_experiment("kl_vs_fp32").jobs({"sweep": {"seq_len": range(2, 100), "max_tokens": range(1, 100)}})


@pytest.mark.heavy
def test_a_sweep_stores_a_run_for_each_value(tiny, tmp_path):
    results = pl.run("kl_vs_fp32", model=tiny, regimes="fp32", out=tmp_path, sweep={"max_tokens": [1, 9]})
    assert results.summary[["sweep.max_tokens", "positions"]].values.tolist() == [[1, 1], [9, 9]]


def test_list_shows_experiments_keys_and_regimes(cli):
    assert {"qwen3_kl", "fp16_naive"} <= set(cli("list")[1].split())
    assert all("platform" in cli("list", experiment.name)[1] for experiment in list_experiments())
    assert "policy: p=f16,c=f16,o=f32" in cli("list", "fp16_naive")[1]


@pytest.mark.parametrize("experiment", list_experiments(), ids=lambda experiment: experiment.name)
def test_each_listed_default_can_be_typed_back(experiment):
    config = experiment.jobs({})[0].config
    words = [f"{key}={as_typed(value)}" for key, value in config.model_dump(mode="json").items()]
    assert experiment.jobs(parse_overrides(words))[0].config == config


def test_a_mapping_serves_wherever_it_does_in_run(cli):
    assert "name: mine" in cli("list", "{name: mine, base: fp16}")[1]
    finished = ROOT / "tests/fixtures/format_1/finished"
    assert cli("resume", finished, "mesh={data: 1}")[0] == 0
    assert cli("resume", finished, "hosts.id=first")[0] == 2


def test_explain_folds_layers_that_are_alike(tiny, cli, tmp_path):
    (tmp_path / "[bold].yaml").write_text("base: fp16\nrules: [{scope: layers.1.mlp.down, format: fp32}]")
    status, printed = cli("explain", "regime=[bold].yaml", f"model={tiny}")
    rows = {tuple(line.split()[:2]) for line in printed.splitlines()}
    assert status == 0
    assert printed.startswith("[bold]: ")
    assert {("layers.0,2.mlp.down", "fp16"), ("layers.1.mlp.down", "fp32"), ("layers.0-2.mlp.norm", "fp32")} <= rows


@pytest.mark.heavy
def test_doctor_prints_its_table(cli):
    status, printed = cli("doctor")
    assert status == 0
    assert "matmul accumulator bits" in printed


def python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout


@pytest.mark.heavy
def test_help_lists_and_config_errors_load_nothing_heavy():
    code = """
import sys
from precision_lab.cli import main
main(["--help"]), main(["list"]), main(["run", "exp=kl_vs_fp32", "regimes=[bf61]"])
print(sorted({"jax", "flax", "pandas"} & set(sys.modules)))"""
    assert python(code).endswith("[]\n")


@pytest.mark.heavy
def test_importing_and_compiling_change_no_global_setting():
    code = """
import os, jax, flax.nnx
before = dict(jax.config.values), os.environ.get("XLA_FLAGS")
import precision_lab as pl
[getattr(pl, name) for name in pl.__all__], pl.jit(abs)(1.0)
print(before == (dict(jax.config.values), os.environ.get("XLA_FLAGS")))"""
    assert python(code) == "True\n"


@pytest.mark.heavy
def test_a_pipe_that_takes_only_ascii_gets_escapes():
    command = [sys.executable, "-m", "precision_lab", "list"]
    assert b"1\\xd7128" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
