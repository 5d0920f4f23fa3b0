"""The suite's layers import in one direction, and no modules import each other in a cycle."""

import ast
import graphlib
import sys
from pathlib import Path

import pytest

import lossscale_bench

SUITE = Path(lossscale_bench.__file__).parent
SHARED = {"cases", "errors", "files", "metrics"}
ALLOWED_LAYERS = {
    **{name: set() for name in sorted(SHARED)},
    "protocol": set(),
    "store": set(),
    "analysis": {"store"},
    "runner": {"protocol", "store", "analysis"},
    "worker": {"protocol", "analysis"},
    "report": {"store", "analysis"},
    "api": {"store", "analysis", "report"},
    "cli": {"protocol", "store", "analysis", "runner", "report"},
}


def get_module_name(path):
    return ".".join(path.relative_to(SUITE.parent).with_suffix("").parts).removesuffix(".__init__")


def list_imports(path):
    """Includes the imports inside functions, but not those under `if TYPE_CHECKING`."""
    names = set()
    nodes = [ast.parse(path.read_text())]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            nodes += ast.iter_child_nodes(node)
    return names


IMPORTS = {get_module_name(path): list_imports(path) for path in SUITE.rglob("*.py")}


def list_layer_imports(layer):
    return {name for module, names in IMPORTS.items() if module.split(".")[1:2] == [layer] for name in names}


def test_every_layer_has_a_rule():
    assert {module.split(".")[1] for module in IMPORTS if "." in module} - {"__main__"} <= set(ALLOWED_LAYERS)


@pytest.mark.parametrize("layer", sorted(set(ALLOWED_LAYERS) & {module.split(".")[-1] for module in IMPORTS}))
def test_layer_imports_only_lower_layers(layer):
    names = list_layer_imports(layer)
    layers = {name.split(".")[1] for name in names if name.startswith("lossscale_bench.")}
    assert layers <= {layer, *SHARED, *ALLOWED_LAYERS[layer]}
    assert [name for name in names if name.startswith("lossscale._")] == []
    if layer in ("runner", "cli", "analysis"):
        assert {name.partition(".")[0] for name in names}.isdisjoint({"tensorflow", "keras", "lossscale"})


@pytest.mark.parametrize("layer", [*sorted(SHARED), "protocol"])
def test_modules_that_every_worker_imports_need_only_the_standard_library(layer):
    packages = {name.partition(".")[0] for name in list_layer_imports(layer)}
    assert packages
    assert packages <= {"lossscale_bench", *sys.stdlib_module_names}


def test_imports_have_no_cycle():
    graph = {
        module: {name if name in IMPORTS else name.rpartition(".")[0] for name in names} & set(IMPORTS)
        for module, names in IMPORTS.items()
    }
    graph["lossscale_bench"] = set()  # Modules import it for its version, and it loads the Python API lazily.
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(IMPORTS)
