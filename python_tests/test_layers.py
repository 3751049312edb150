"""Imports point one way."""

import ast
from pathlib import Path

import fastdet

PACKAGE = Path(fastdet.__file__).parent
# Lowest first. A part may import only parts on earlier lines.
LAYERS = [
    ["errors", "wording", "_native"],
    ["backends", "files", "framing", "hardware", "pixel_format", "yaml_files"],
    ["ops"],
    ["adapters", "data"],
    ["models", "drawing"],
    ["prediction", "environment"],
    ["evaluation"],
    ["export"],
    ["training"],
    ["demo", "preview"],
    ["cli"],
    ["__main__", "__init__"],
]
HEIGHT = {part: height for height, parts in enumerate(LAYERS) for part in parts}
HOSTS = {"torchvision", "transformers", "ultralytics"}
PEERS = {"openvino", "lsnms", "powerboxes", "pycocotools"}


def imports():
    """Each source file with each dotted name that it imports, at any depth."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.relative_to(PACKAGE), (prefix + alias.name).split(".")) for alias in node.names)


def test_parts_import_only_lower_ones():
    upward = []
    for path, (root, *names) in imports():
        source, target = Path(path.parts[0]).stem, names[0] if names else "__init__"
        if root == "fastdet" and target not in (source, "__version__") and HEIGHT[target] >= HEIGHT[source]:
            upward.append(f"{path} imports {target}")
    assert upward == []


def test_no_peer_is_imported():
    assert [path for path, (root, *_) in imports() if root in PEERS] == []


def test_only_its_adapter_imports_a_host():
    hosts = [(path, root) for path, (root, *_) in imports() if root in HOSTS]
    assert [path for path, host in hosts if path.with_suffix("").parts[:2] != ("adapters", host)] == []
