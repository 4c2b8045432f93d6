import ast
from pathlib import Path

import pytest

import cigt_tf

PACKAGE = Path(cigt_tf.__file__).parent

UTILITIES = {"console", "errors", "files", "memory", "spreadsheets", "startup"}
# What each package may import, apart from the utilities. A row names only rows above it.
ALLOWED_IMPORTS = {
    "metadata": set(),
    "metrics": {"metadata"},
    "config": {"metadata"},
    "layers": set(),
    "model": {"config", "layers", "metadata", "metrics"},
    "data": {"config", "metadata", "metrics"},
    "runs": {"config", "data", "metadata", "metrics", "model"},
    "report": {"config", "data", "metadata", "metrics", "runs"},
    "training": {"config", "data", "layers", "metadata", "metrics", "model", "runs"},
    "inference": {"data", "layers", "metadata", "metrics", "model", "runs"},
    "export": {
        "config",
        "data",
        "inference",
        "layers",
        "metadata",
        "metrics",
        "model",
        "report",
        "runs",
    },
    "search": {"config", "data", "export", "inference", "metadata", "model", "training"},
    **dict.fromkeys(sorted(UTILITIES), frozenset()),
}


def list_imported_packages(source):
    modules = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports must be absolute"
            modules += [f"{node.module}.{alias.name}" for alias in node.names]
    return {module.split(".")[1] for module in modules if module.startswith("cigt_tf.")}


def test_every_form_of_import_is_detected():
    source = "import cigt_tf.a.x\nfrom cigt_tf import b\ndef f():\n  from cigt_tf.c.y import z"
    assert list_imported_packages(source) == {"a", "b", "c"}


@pytest.mark.parametrize("name", ALLOWED_IMPORTS)
def test_a_package_imports_only_the_packages_below_it(name):
    paths = [*PACKAGE.glob(f"{name}/**/*.py"), *PACKAGE.glob(f"{name}.py")]
    imported = set().union(*(list_imported_packages(path.read_bytes()) for path in paths))
    assert paths
    assert imported - UTILITIES - {name} <= ALLOWED_IMPORTS[name]


def test_every_package_has_a_rule():
    names = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert names - ALLOWED_IMPORTS.keys() == {"__init__", "__main__", "api", "cli"}
