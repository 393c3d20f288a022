"""The import rules of docs/architecture.md. The source is parsed, so imports inside functions count too."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    ("utils", "errors", "files", "console", "state_dicts"),
    *[(name,) for name in ("ops", "mixers", "optim", "contract", "integrations", "experiments", "bench")],
    ("",),  # tokenmixers/__init__.py
    ("cli",),
    ("__main__",),
]
LAYER_INDEXES = {name: index for index, names in enumerate(LAYERS) for name in names}
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in (ROOT / "tokenmixers").rglob("*.py")
}


def find_imports(tree):
    modules = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            submodules = (f"{node.module}.{alias.name}" for alias in node.names)
            modules |= {name if name in TREES else node.module for name in submodules}
    return modules & TREES.keys()


IMPORTS = {module: find_imports(tree) for module, tree in TREES.items()}


def get_layer_index(module):
    return LAYER_INDEXES[f"{module}.".split(".")[1]]


def test_no_module_imports_from_a_higher_layer():
    pairs = [(module, imported) for module in IMPORTS for imported in IMPORTS[module]]
    assert ("tokenmixers.mixers.attention", "tokenmixers.mixers.base") in pairs
    assert [pair for pair in pairs if get_layer_index(pair[1]) > get_layer_index(pair[0])] == []


def test_imports_have_no_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == TREES.keys()  # A cycle raises CycleError.


def test_class_names_are_unique():
    counts = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert counts["Mixer"] == 1
    assert [name for name, count in counts.items() if count > 1] == []
