"""Render the pages as static completion scripts, so that completion never starts Python."""

import re
import shlex
from collections.abc import Iterator, Sequence

from tools.manual.pages import GENERATED, Page, Parameter


def _get_hint(parameter: Parameter) -> str:
    """Return the first sentence of the help of `parameter`, to show beside a completion."""
    return re.split(r"\. (?=[A-Z])", parameter.help)[0].removesuffix(".")


BASH = """\
# %(generated)s

_iotctl() {
    local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} candidates= paths=
    # Bash splits --flag=value into three words.
    if [[ $word == = ]]; then
        word=
    elif [[ $previous == = ]]; then
        previous=${COMP_WORDS[COMP_CWORD - 2]}
    fi
    if ((COMP_CWORD == 1)); then
        candidates='%(commands)s'
        [[ $word == -* ]] && candidates='%(flags)s'
    else
        case "${COMP_WORDS[1]} $previous" in
%(cases)s
        esac
    fi
    COMPREPLY=($(compgen -W "$candidates" -- "$word"))
    [[ $paths == files ]] || compopt +o default 2>/dev/null
    [[ $paths == directories ]] && compopt -o dirnames 2>/dev/null
    return 0
}

complete -o default -F _iotctl iotctl"""


def render_bash(root: Page, commands: Sequence[Page]) -> str:
    """Return the bash completion script for the program `root` and its `commands`."""

    def format_flags(page: Page) -> str:
        return " ".join(flag for option in page.options for flag in option.flags)

    cases = []
    for page in commands:
        actions: dict[str, list[str]] = {}
        for option in (option for option in page.options if option.value):
            action = f"candidates={shlex.quote(' '.join(option.choices))} paths={option.paths}"
            actions.setdefault(action, []).extend(f"'{page.name} {flag}'" for flag in option.flags)
        cases += [f"{' | '.join(patterns)}) {action} ;;" for action, patterns in actions.items()]
        flag_action = f"[[ $word == -* ]] && candidates='{format_flags(page)}'"
        cases.append(f"'{page.name} '*) paths=files; {flag_action} ;;")
    return BASH % {
        "generated": GENERATED,
        "commands": " ".join(page.name for page in commands),
        "flags": format_flags(root),
        "cases": "\n".join(" " * 12 + case for case in cases),
    }


ZSH = """\
#compdef iotctl
# %(generated)s

_iotctl() {
    local -a commands=(
%(commands)s
    )
    if ((CURRENT == 2)); then
        _arguments %(flags)s '1: :{_describe command commands}'
        return
    fi
    shift words
    ((CURRENT--))
    case $words[1] in
%(cases)s
    esac
}

if [[ $funcstack[1] == _iotctl && $zsh_eval_context[-1] != file ]]; then
    _iotctl "$@"
else
    compdef _iotctl iotctl
fi"""


def render_zsh(root: Page, commands: Sequence[Page]) -> str:
    """Return the zsh completion script for the program `root` and its `commands`."""

    def generate_specs(page: Page) -> Iterator[str]:
        for option in page.options:
            hint = re.sub(r"[][:\\]", r"\\\g<0>", _get_hint(option))
            action = {"files": "_files", "directories": "_files -/"}.get(option.paths, " ")
            action = f"({' '.join(option.choices)})" if option.choices else action
            for flag in option.flags:
                separator = ("=" if flag.startswith("--") else "+") if option.value else ""
                value = f":{option.value}:{action}" if option.value else ""
                yield shlex.quote(f"{'*' * option.repeatable}{flag}{separator}[{hint}]{value}")

    cases = [
        " \\\n            ".join(
            [f"{page.name}) _arguments -S", *generate_specs(page), "'*:file:_files' ;;"]
        )
        for page in commands
    ]
    described = (shlex.quote(f"{page.name}:{page.summary.removesuffix('.')}") for page in commands)
    return ZSH % {
        "generated": GENERATED,
        "commands": "\n".join(" " * 8 + line for line in described),
        "flags": " ".join(generate_specs(root)),
        "cases": "\n".join(" " * 8 + case for case in cases),
    }


FISH = """\
# %(generated)s

function __iotctl_at --argument-names name
    set --local words (commandline -opc)
    test "$words[2]" = "$name"
end

complete -c iotctl -n __iotctl_at -f
%(lines)s"""


def render_fish(root: Page, commands: Sequence[Page]) -> str:
    """Return the fish completion script for the program `root` and its `commands`."""

    def generate_arguments() -> Iterator[list[str]]:
        for page in commands:
            yield ["-n", "__iotctl_at", "-a", page.name, "-d", page.summary.removesuffix(".")]
        for page in (root, *commands):
            for option in page.options:
                words = ["-n", f"__iotctl_at {page.name}".strip()]
                for flag in option.flags:
                    words += ["-l" if flag.startswith("--") else "-s", flag.lstrip("-")]
                if option.paths == "files":
                    words += ["-r", "-F"]
                elif option.paths:
                    words += ["-x", "-a", "(__fish_complete_directories)"]
                elif option.value:
                    words += ["-x", "-a", " ".join(option.choices)] if option.choices else ["-x"]
                yield [*words, "-d", _get_hint(option)]

    rules = (shlex.join(["complete", "-c", "iotctl", *words]) for words in generate_arguments())
    return FISH % {"generated": GENERATED, "lines": "\n".join(rules)}
