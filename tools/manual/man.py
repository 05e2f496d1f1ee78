"""Render a command's page as roff, for man."""

import re
from collections.abc import Iterator, Sequence

from iotctl import __version__
from iotctl.cli.main import INTERRUPTED, PIPE_CLOSED
from iotctl.errors import IotctlError, RequirementError, UsageError
from tools.manual.pages import GENERATED, Page, Parameter

EXIT_STATUS = {
    0: "Done.",
    IotctlError.exit_code: "Bad input or failed work.",
    UsageError.exit_code: "Bad usage.",
    RequirementError.exit_code: "A --require condition was not met.",
    INTERRUPTED: "Interrupted.",
    PIPE_CLOSED: "The output pipe was closed.",
}
ROFF_ESCAPES = str.maketrans(
    {"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", "^": r"\(ha", "~": r"\(ti"}
)


def _escape_roff(text: str) -> str:
    """Return `text` with every character that roff interprets escaped."""
    escaped = re.sub(r"[^\0-\x7f]", lambda c: rf"\[u{ord(c[0]):04X}]", text.translate(ROFF_ESCAPES))
    return re.sub(r"^\.", r"\\&.", escaped, flags=re.MULTILINE)


def render_man_page(page: Page, commands: Sequence[Page] = ()) -> Iterator[str]:
    """Yield the lines of the man page for `page`; with `commands`, of the program's own page."""
    title = "iotctl" if commands else f"iotctl-{page.name}"
    yield rf".\" {GENERATED}"
    yield f'.TH {_escape_roff(title.upper())} 1 "" "iotctl {__version__}" "iotctl manual"'
    yield ".nh\n.ad l"
    yield ".SH NAME"
    yield rf"{_escape_roff(title)} \- {_escape_roff(page.summary.removesuffix('.'))}"
    yield ".SH SYNOPSIS\n.B iotctl" + (
        "\n.I COMMAND" if commands else f" {_escape_roff(page.name)}"
    )
    yield r"[\fIOPTIONS\fR]"
    for argument in page.arguments:
        word = rf"\fI{argument.value}\fR"
        yield word if argument.required else f"[{word}]"
    yield ".SH DESCRIPTION"
    yield "\n.PP\n".join(map(_escape_roff, [page.summary, *page.paragraphs]))
    if commands:
        yield ".SH COMMANDS"
    for command in commands:
        yield f".TP\n.BR {_escape_roff(f'iotctl-{command.name}')} (1)"
        yield _escape_roff(command.summary)
    for heading, parameters in (("ARGUMENTS", page.arguments), ("OPTIONS", page.options)):
        if parameters:
            yield f".SH {heading}"
            yield from map(_render_parameter, parameters)
    yield f".SH EXAMPLE\n.EX\n{_escape_roff(page.example)}\n.EE"
    if commands:
        yield ".SH EXIT STATUS"
        yield from (
            f".TP\n.B {code}\n{_escape_roff(meaning)}" for code, meaning in EXIT_STATUS.items()
        )
    else:
        yield ".SH SEE ALSO\n.BR iotctl (1)"


def _render_parameter(parameter: Parameter) -> str:
    """Return the tagged paragraph that describes `parameter`."""
    term = ", ".join(rf"\fB{_escape_roff(flag)}\fR" for flag in parameter.flags)
    if parameter.value:
        term += rf" \fI{_escape_roff(parameter.value)}\fR"
    sentences = [parameter.help]
    if any(choice not in parameter.value + parameter.help for choice in parameter.choices):
        sentences.append(f"One of: {', '.join(parameter.choices)}.")
    if parameter.default:
        sentences.append(f"Default: {parameter.default}.")
    return f".TP\n{term.strip()}\n{_escape_roff(' '.join(sentences).strip())}"
