"""Generate man/ and completions/ from the command tree: python -m tools.manual [DIRECTORY]."""

import sys
from pathlib import Path

from iotctl.cli.main import build_command_tree
from tools.manual import shells
from tools.manual.man import render_man_page
from tools.manual.pages import build_page


def generate_files() -> dict[str, str]:
    """Return the text of each generated file, by its path in the repository."""
    tree = build_command_tree()
    root = build_page("", tree)
    commands = [build_page(name, command) for name, command in tree.commands.items()]
    files = {
        "man/iotctl.1": "\n".join(render_man_page(root, commands)),
        **{f"man/iotctl-{page.name}.1": "\n".join(render_man_page(page)) for page in commands},
        "completions/iotctl.bash": shells.render_bash(root, commands),
        "completions/_iotctl": shells.render_zsh(root, commands),
        "completions/iotctl.fish": shells.render_fish(root, commands),
    }
    return {path: text + "\n" for path, text in files.items()}


def write_files(output_directory: Path) -> None:
    """Replace the man pages and completions under `output_directory`."""
    for page in output_directory.glob("man/iotctl*.1"):
        page.unlink()
    for name, text in generate_files().items():
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write_files(Path(sys.argv[1] if sys.argv[1:] else "."))
