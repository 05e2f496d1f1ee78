"""The package's layers: imports point down, and only cli/ uses the process's standard streams."""

import ast
from functools import cache

from tests.conftest import ROOT

PACKAGE = ROOT / "iotctl"
LAYERS = (
    *("__main__", "cli", "api", "profiling", "detection", "export", "inference", "evaluation"),
    *("reports", "models", "prepare", "simulation", "datasets", "capture", "table"),
    *("native", "io", "workers", "errors"),
)
# These are the entry points of child processes, which reply on their standard output.
CHILD_PROGRAMS = ("profiling/worker.py",)


@cache
def parse_modules():
    """Return (relative path, layer, syntax nodes) for each module except `iotctl.__init__`."""
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    return [
        (str(path), layer, list(ast.walk(ast.parse((PACKAGE / path).read_text()))))
        for path in paths
        if (layer := path.parts[0].removesuffix(".py")) != "__init__"
    ]


def find_imports(nodes):
    """Yield the dotted name of everything that `nodes` import, split at the dots."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down():
    upward = [
        f"{path} imports {'.'.join(name)}"
        for path, layer, nodes in parse_modules()
        for name in find_imports(nodes)
        if name[0] == "iotctl" and name[1] != "__version__"
        if name[1] not in LAYERS[LAYERS.index(layer) :]
    ]
    assert upward == []


def test_only_the_command_line_uses_typer_rich_and_standard_streams():
    uses = []
    for path, layer, nodes in parse_modules():
        if layer != "cli" and path not in CHILD_PROGRAMS:
            uses += [(path, name) for name in find_imports(nodes) if name[0] in ("typer", "rich")]
            names = (ast.unparse(n) for n in nodes if isinstance(n, ast.Attribute | ast.Name))
            uses += [(path, name) for name in names if name in ("sys.stdin", "sys.stdout", "print")]
    assert uses == []


def test_architecture_page_lists_the_packages_in_import_order():
    page = (ROOT / "docs" / "architecture.md").read_text()
    positions = [page.index(f"| `{layer}/` |") for layer in LAYERS if (PACKAGE / layer).is_dir()]
    assert positions == sorted(positions)
