"""The examples in the README, the manual, every --help and every API docstring run as written."""

import doctest
import inspect
import re
import shutil

import pytest

import iotctl
from iotctl.cli.main import COMMANDS, build_command_tree
from tests.conftest import DEMO, ROOT, run_shell
from tests.fork_server import start_fork_server

README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
API_FUNCTIONS = [name for name in iotctl.__all__ if name.islower()]


def find_examples(page, language):
    """Return the blocks of `page` in `language`. Blocks that cannot run are fenced as text."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def run_script(tmp_path_factory):
    bin_directory = tmp_path_factory.mktemp("bin")
    with start_fork_server(bin_directory):
        yield lambda script, directory: run_shell(
            f'PATH="{bin_directory}:$PATH"\n{script}', directory
        )


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """The files that the examples of --help and of docstrings assume."""
    directory = tmp_path_factory.mktemp("examples")
    flows = iotctl.extract_flows([DEMO / "train.pcap.zst"])
    iotctl.write_table(
        iotctl.label_rows(flows, rules=DEMO / "rules.csv"), directory / "flows.parquet"
    )
    iotctl.write_table(
        iotctl.train_models(directory / "flows.parquet"), directory / "scored.parquet"
    )
    iotctl.export_model(directory / "scored.parquet", directory / "model.pt")
    return directory


def test_readme_examples_run_with_the_installed_command(clone):
    run_shell("\n".join(find_examples(README, "sh")), clone)


@pytest.mark.parametrize(
    "page", [page for page in MANUAL if find_examples(page, "sh")], ids=lambda page: page.name
)
def test_manual_examples_run(page, clone, run_script):
    run_script("\n".join(find_examples(page, "sh")), clone)


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_example_runs(name, clone, example_files, run_script):
    tree = build_command_tree()
    example = inspect.cleandoc((tree.commands[name] if name else tree).help).partition("\b\n")[2]
    assert f"iotctl {name}" in example
    shutil.copytree(example_files, clone, dirs_exist_ok=True)
    run_script(example, clone)


@pytest.mark.parametrize("name", API_FUNCTIONS)
def test_docstring_example_runs(name, clone, example_files, monkeypatch):
    shutil.copytree(example_files, clone, dirs_exist_ok=True)
    monkeypatch.chdir(clone)
    docstring = getattr(iotctl, name).__doc__
    examples = doctest.DocTestParser().get_doctest(docstring, {"iotctl": iotctl}, name, None, None)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert results.attempted > 0
    assert results.failed == 0


def test_manual_covers_every_command_and_function():
    manual = "".join(page.read_text() for page in MANUAL)
    assert [name for name in COMMANDS if not re.search(f"(`|iotctl ){name}", manual)] == []
    api_page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in iotctl.__all__ if f"`{name}" not in api_page] == []


def test_links_have_targets():
    for page in (README, *MANUAL):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
