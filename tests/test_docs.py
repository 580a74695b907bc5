"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import pyarrow.parquet
import pytest

import precision_lab as pl
from precision_lab import cli, figures
from precision_lab.devices import compiler
from precision_lab.devices.haste import hasty_options
from precision_lab.numerics.presets import presets
from precision_lab.studies.experiments import get_experiment, list_experiments, parse_overrides

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "results/README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = r"(?:python -m precision_lab|precision-lab) (.*)"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page, language):
    names = {"__name__": "example"}
    exec(compile("\n".join(blocks(page, language)), page.name, "exec"), names)
    return names


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
@pytest.mark.heavy
def test_python_examples_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    run_examples(page, "python")


@pytest.mark.torch
def test_the_readme_fixes_a_module_that_pytorch_itself_turns_to_nan():
    names = run_examples(ROOT / "README.md", "python torch")
    assert names["module"].half()(names["x"].half()).isnan().any()
    assert {str(weight.dtype) for weight in names["fixed"].parameters()} == {"torch.float16", "torch.float32"}


@pytest.mark.hub
def test_the_tutorial_prints_what_it_says(tmp_path, monkeypatch, capsys):
    """Each block of commands is followed by lines of its output, in which … stands for anything."""
    page = ROOT / "docs/tutorial.md"
    monkeypatch.chdir(tmp_path)
    strict, quick = compiler.strict_options, hasty_options(compiler.default_device())
    monkeypatch.setattr(compiler, "strict_options", lambda device: strict(device) | quick)  # its model is tiny
    for commands, excerpt in zip(blocks(page, "sh"), blocks(page, "text"), strict=True):
        for line in commands.replace("\\\n", " ").splitlines():
            if own := re.fullmatch(COMMAND, line):
                assert cli.main(shlex.split(own[1])) == 0
            else:
                print(subprocess.check_output(line, shell=True, text=True))
        printed = " ".join(capsys.readouterr().out.split())
        for line in excerpt.splitlines():
            assert re.search(".*".join(re.escape(" ".join(part.split())) for part in line.split("…")), printed), line


@each_page
def test_commands_and_yaml_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fix.yaml").write_text("base: fp16")  # the tutorial makes it
    text = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    for command in re.findall(COMMAND, text):
        verb, *words = shlex.split(re.split(r" [&>|]", command)[0], comments=True)
        assert verb in cli._VERBS
        if verb == "run":
            keys = parse_overrides(word for word in words if not word.startswith("--"))
            assert get_experiment(keys.pop("exp")).jobs(keys)
    for block in blocks(page, "yaml"):
        (file := tmp_path / "example.yaml").write_text(block)
        assert get_experiment(str(file)).jobs({}) if "study:" in block else pl.get_regime(file)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_experiment_and_preset_is_in_the_manual():
    experiments, regimes = ((ROOT / f"docs/{name}.md").read_text() for name in ("experiments", "regimes"))
    assert [each.name for each in list_experiments() if f"`{each.name}`" not in experiments] == []
    assert [name for name in presets() if f"`{name}`" not in regimes] == []


def test_every_page_and_public_name_is_in_the_manual():
    readme, manual = (ROOT / "README.md").read_text(), "".join(page.read_text() for page in PAGES)
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
    assert [name for name in pl.__all__ if not re.search(rf"pl\.{name}\b", manual)] == []
    assert [name for name in figures.__all__ if f"`{name}`" not in manual] == []


def test_every_published_table_and_column_is_in_the_manual():
    manual, files = "".join(page.read_text() for page in PAGES), list(ROOT.glob("results/published/*/*.parquet"))
    names = {name for file in files for name in (file.stem, *pyarrow.parquet.read_schema(file).names)}
    missing = {name for name in names if f"`{name}`" not in manual}
    stems = {re.sub(r"^realised_|_(low|high|min|max)$", "", name) for name in missing}
    assert files and {stem for stem in stems if f"`{stem}`" not in manual} == set()


def test_every_key_describes_itself():
    """`list NAME` is the reference for keys."""
    for experiment in list_experiments():
        assert [key for key, field in experiment.config_class.model_fields.items() if not field.description] == []
