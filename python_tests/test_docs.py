"""Every Python block of the README and the manual runs, with one namespace a page, and the reference is complete."""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest

import fastdet
from fastdet import ops, training
from fastdet.models import save_model
from python_tests.colour_detector import RED, colour_detector, save, save_video, scene
from python_tests.data.writers import write_xml_folders

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks_of(page):
    """Each block, moved down to its own line so that a traceback points into the page."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in BLOCK.finditer(text)]


def pets_detector():
    model = colour_detector()
    model.classes = ["dog", "cat"]
    return model


def write_run(path):
    path.mkdir(parents=True)
    save_model(pets_detector(), path / "model.safetensors")


# The files that snippets read, by the text that names them.
FILES = {
    '"my_data"': lambda: write_xml_folders(Path("my_data")),
    '"street.jpg"': lambda: save(scene((1, 1, RED)), Path("street.jpg")),
    '"photos"': lambda: save(scene((1, 1, RED)), Path("photos/a.jpg")),
    '"clip.mp4"': lambda: save_video([scene((1, 1, RED))] * 3, Path("clip.mp4")),
    '"runs/first"': lambda: write_run(Path("runs/first")),
    '"model.onnx"': lambda: fastdet.export_onnx(pets_detector(), "model.onnx"),
}


def train_briefly(data, out, **settings):
    training.Settings(minutes=settings.get("minutes"), epochs=settings.get("epochs"))  # what is replaced must be valid
    shutil.rmtree(out, ignore_errors=True)
    brief = {"epochs": 1, "minutes": None, "pretrained": False, "workers": 0, "progress": False}
    return training.train(data, out, **(settings | brief))


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(fastdet, "train", train_briefly)
    blocks = blocks_of(page)
    for name, write in FILES.items():
        if any(name in block for block in blocks):
            write()
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_snippet_is_passed_over(page):
    assert len(blocks_of(page)) == page.read_text(encoding="utf-8").lower().count("```py")


@pytest.mark.parametrize("page", ["operators.md", "api/ops.md"])
def test_every_operator_is_listed(page):
    functions = {name for name, _ in inspect.getmembers(ops, inspect.isfunction)}
    assert "nms" in functions
    assert functions - set(re.findall(r"\w+", (ROOT / "docs" / page).read_text(encoding="utf-8"))) == set()


def test_the_reference_has_every_top_level_name():
    text = (ROOT / "docs" / "api" / "index.md").read_text(encoding="utf-8")
    assert [name for name in fastdet._EXPORTS if f"`{name}`" not in text and f":: fastdet.{name}\n" not in text] == []


def test_every_name_works_as_spelt_after_importing_the_package_alone():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    names = sorted(set(re.findall(r"`(fastdet(?:\.\w+)+)[`(]", text)))
    assert "fastdet.models.load_model" in names
    # A fresh package for each, as an earlier name may have imported what a later one needs.
    script = f"""
import importlib, sys
for name in {names}:
    sys.modules.pop("fastdet", None)
    eval(name, {{"fastdet": importlib.import_module("fastdet")}})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
