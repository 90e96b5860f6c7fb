"""Imports go one way, and `import gpudnn` costs little and touches nothing."""

import ast
from pathlib import Path

import pytest
from surroundings import python

ROOT = Path(__file__).parents[1]
# From the bottom up. A module may import from its own layer and from those before it; any other is in the last.
LAYERS = [{"descriptors"}, {"kernels"}, {"engines", "host_fallback"}, {"primitives"}, set(), {"cli", "__main__"}]
FUNCTIONS = LAYERS.index(set())
# Only these parts may import a vendor's package.
VENDORS = {
    "dpctl": {"engines", "cli"},
    "dpnp": {"engines", "cli"},
    "numba_dpex": {"engines"},
    "cuda": {"engines"},
    "cupy": {"engines", "cli"},
    "torch": {"engines", "cli", "torch"},
    "numba": {"engines", "host_fallback", "kernels"},
}


def imports():
    """Each module's part of gpudnn, its path, and a dotted name that it imports."""
    for folder in ("gpudnn", "kernels", "host_fallback"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            part = path.relative_to(ROOT / "gpudnn" if folder == "gpudnn" else ROOT).parts[0].removesuffix(".py")
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    yield from ((part, path.name, (prefix + alias.name).split(".")) for alias in node.names)


def layer(part):
    return next((height for height, parts in enumerate(LAYERS) if part in parts), FUNCTIONS)


@pytest.fixture(scope="module")
def found():
    return list(imports())


def test_imports_go_one_way(found):
    ours = [(part, file, name) for part, file, name in found if name[0] == "gpudnn" and len(name) > 1]
    assert ours
    assert [(part, file, name) for part, file, name in ours if layer(name[1]) > layer(part)] == []


def test_the_reference_shares_no_code_with_the_kernels(found):
    used = {name[1] for part, _, name in found if part == "reference" and name[0] == "gpudnn"}
    assert used == {"descriptors", "reference"}


def test_only_an_engine_imports_its_vendor_s_packages(found):
    assert [(part, file, name) for part, file, name in found if part not in VENDORS.get(name[0], {part})] == []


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
