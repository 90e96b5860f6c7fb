"""Imports go one way, and `import gpudnn` costs little and touches nothing."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from surroundings import python

ROOT = Path(__file__).parents[1]
# From the bottom up. A part may import from itself and from earlier layers. The front ends come after all of these.
LAYERS = [
    {"descriptors"},
    {"kernels", "reference"},
    {"runtime", "ops"},
    {"host_fallback", "planning"},
    {"backends", "graph"},
    {"api", "post", "math"},
    {"tools"},
]
# Only these parts may import a vendor's package.
VENDORS = {
    "dpctl": {"backends", "tools"},
    "dpnp": {"backends", "tools"},
    "numba_dpex": {"backends"},
    "cuda": {"backends"},
    "cupy": {"backends", "tools"},
    "torch": {"backends", "tools", "torch"},
    "onnx": {"onnx", "tools"},
    "numba": {"backends", "host_fallback", "kernels"},
}


def modules():
    """Each module's path, by its dotted name."""
    found = {}
    for folder in ("gpudnn", "kernels", "host_fallback"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            words = path.relative_to(ROOT / "gpudnn" if folder == "gpudnn" else ROOT).with_suffix("").parts
            found[".".join(["gpudnn", *words]).removesuffix(".__init__")] = path
    return found


@pytest.fixture(scope="module")
def imports():
    """For each module, those that it imports anywhere: in a function, or only for its types, too."""
    paths = modules()

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in paths else node.module for name in names)

    return {name: set(imported(path)) for name, path in paths.items()}


def part(module):
    return [*module.split("."), "__init__"][1]


def layer(name):
    return next((height for height, parts in enumerate(LAYERS) if name in parts), len(LAYERS))


def parts_used_by(imports, name):
    used = (other for module, others in imports.items() if part(module) == name for other in others)
    return {part(other) for other in used if other.startswith("gpudnn.")} - {name}


def test_imports_go_one_way(imports):
    pairs = [(name, used) for name in set().union(*LAYERS) for used in parts_used_by(imports, name)]
    assert pairs
    assert sorted((name, used) for name, used in pairs if layer(used) >= layer(name)) == []


def test_no_modules_import_each_other_in_a_circle(imports):
    assert len(list(TopologicalSorter(imports).static_order())) > len(imports)


def test_the_reference_shares_no_code_with_the_kernels(imports):
    assert parts_used_by(imports, "reference") == {"descriptors"}


def test_the_host_engine_needs_only_the_runtime_and_the_kernels(imports):
    assert parts_used_by(imports, "host_fallback") == {"descriptors", "kernels", "runtime"}


def test_only_an_engine_imports_its_vendor_s_packages(imports):
    uses = {(part(module), other.partition(".")[0]) for module, others in imports.items() for other in others}
    assert [(name, package) for name, package in uses if name not in VENDORS.get(package, {name})] == []


def test_importing_gpudnn_loads_no_compiler_or_runtime_and_starts_nothing(tmp_path):
    script = """
        import threading
        heavy = {"numba", "numba_dpex", "torch", "dpctl", "dpnp", "ml_dtypes", "cupy", "cuda.bindings"}
        print(sorted(heavy & set(sys.modules)), threading.active_count())
    """
    assert python(script, GPUDNN_CACHE_DIR=tmp_path) == "[] 1"
    assert not list(tmp_path.iterdir())


def test_the_host_engine_loads_no_device_s_runtime(host):
    script = """
        dnn.binary("add", np.ones(4, "f4"), 1)
        print(sorted({"torch", "dpctl", "ml_dtypes", "cupy", "cuda.bindings.driver"} & set(sys.modules)))
    """
    assert python(script) == "[]"
