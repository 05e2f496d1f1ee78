"""The man pages and completions: current, and right in the real shells."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from iotctl.cli.main import COMMANDS
from tests.conftest import ROOT
from tools.manual.__main__ import generate_files, write_files

# A line being typed, and the one word that its last may become.
COMPLETIONS = {
    "iotctl ev": "evaluate",
    "iotctl --v": "--version",
    "iotctl evaluate --req": "--require",
    "iotctl train -m gbdt -m cnn-": "cnn-lstm",
    "iotctl split --by tw": "twins",
    "iotctl split --format=c": "--format=csv",
    "iotctl split label --r": "--ratios",
    "iotctl split --seed sco": None,
    "iotctl label --rules sco": "scored.parquet",
    "iotctl audit -q sco": "scored.parquet",
    "iotctl detect --state s": "spool/",
}
# Bash and zsh complete only at a terminal, so zsh's zpty module types at one: the line, Tab,
# and then keys that turn the result into an echo.
COMPLETION_SCRIPT = r"""
zmodload zsh/zpty
zpty shell "$1"
zpty -w shell "$2; PS1=REA''DY"
zpty -r shell shown '*READY*'
shift 2
for line; do
    zpty -w shell "$line"$'\t\C-a'"echo GO''T "
    zpty -r shell shown '*GOT*READY*'
    print -r -- "$shown"
done
zpty -d shell
"""


def require_programs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


@pytest.fixture(scope="module")
def manual_directory(tmp_path_factory):
    manual_directory = tmp_path_factory.mktemp("manual")
    write_files(manual_directory)
    (manual_directory / "scored.parquet").touch()
    (manual_directory / "spool").mkdir()
    return manual_directory


def run_program(manual_directory, *command):
    # Without this environment's programs on the path: completing must not need them.
    environment = {
        "PATH": os.defpath,
        "HOME": str(manual_directory),
        "TERM": "dumb",
        "LANG": "C.UTF-8",
    }
    program = shutil.which(command[0])
    process = subprocess.run(
        [program, *command[1:]],
        cwd=manual_directory,
        env=environment,
        capture_output=True,
        timeout=60,
    )
    assert (process.returncode, process.stderr) == (0, b"")
    return process.stdout.decode()


def test_the_committed_files_are_current():
    paths = [*ROOT.glob("man/*"), *ROOT.glob("completions/*")]
    committed = {path.relative_to(ROOT).as_posix(): path.read_text() for path in paths}
    current = generate_files()
    stale = [name for name in committed | current if committed.get(name) != current.get(name)]
    assert not stale, "run python -m tools.manual"


@require_programs("groff")
def test_every_page_renders_without_a_warning_and_has_a_pasteable_example(manual_directory):
    def render_page(name):
        return run_program(
            manual_directory, "groff", "-man", "-ww", "-Tutf8", "-P-cbou", f"man/{name}.1"
        )

    index = render_page("iotctl")
    for name in COMMANDS:
        assert f"iotctl-{name}(1)" in index
        assert f"iotctl {name}" in render_page(f"iotctl-{name}").partition("EXAMPLE")[2]
    assert "--require 'macro_f1>=0.8'" in render_page("iotctl-evaluate")


@require_programs("bash", "zsh")
@pytest.mark.parametrize(
    ("shell", "setup_command"),
    [
        ("bash --norc", "source completions/iotctl.bash"),
        ("zsh -f", "fpath+=($PWD/completions); autoload compinit; compinit -uD"),
        ("zsh -f", "autoload compinit; compinit -uD; source completions/_iotctl"),
    ],
)
def test_completion_at_a_terminal(manual_directory, shell, setup_command):
    output = run_program(
        manual_directory,
        "zsh",
        "-fc",
        COMPLETION_SCRIPT,
        "typist",
        shell,
        setup_command,
        *COMPLETIONS,
    )
    completed = [line.split()[-1].rstrip("/") for line in re.findall(r"GOT (.*)", output)]
    assert completed == [
        (word or line.split()[-1]).rstrip("/") for line, word in COMPLETIONS.items()
    ]


@require_programs("fish")
def test_completion_in_fish(manual_directory):
    commands = "".join(f"; complete -C {shlex.quote(line)}; echo DONE" for line in COMPLETIONS)
    output = run_program(
        manual_directory, "fish", "--no-config", "-c", f"source completions/iotctl.fish{commands}"
    )
    for candidates, word in zip(output.split("DONE\n"), COMPLETIONS.values(), strict=False):
        assert re.findall(r"^[^\t\n]+", candidates, re.MULTILINE) == ([word] if word else [])
