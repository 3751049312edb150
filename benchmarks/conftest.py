"""Saves the measurements, with the hardware and versions, as the data from which report.py writes the docs."""

import json
import os
import platform
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import pytest
import torch

import fastdet
from benchmarks.inputs import SEED
from fastdet.backends.native import build_facts

RESULTS = Path(os.environ.get("FASTDET_BENCH_RESULTS", Path(__file__).parent / "results"))
LIBRARIES = (
    *("torch", "torchvision", "openvino", "onnxruntime", "lsnms", "powerboxes"),
    *("ultralytics", "transformers", "scipy", "lap", "opencv-python-headless"),
)


def describe_setting(config):
    processor = config.hook.pytest_benchmark_generate_machine_info(config=config)["cpu"]
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "processor": f"{processor.get('brand_raw')} (family {processor.get('family')})",
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        **build_facts(),
        "seed": SEED,
        "versions": {"fastdet": fastdet.__version__, "python": platform.python_version()}
        | {name: installed[name] for name in LIBRARIES if name in installed},
    }


@pytest.fixture(scope="session")
def destination(request):
    """The file of results, and the setting in which they are measured."""
    return RESULTS / "cpu.json", describe_setting(request.config)


@pytest.fixture(scope="session")
def record(request, destination):
    """`record(section, row, column, value)` saves at once. It updates the saved results if they share its setting."""
    path, setting = destination
    results = json.loads(path.read_text()) if path.exists() else {}
    if results.get("setting") != setting:
        results = {"setting": setting}

    def save(section, row, column, value):
        """None removes an earlier value."""
        cells = results.setdefault(section, {}).setdefault(row, {})
        if value is None:
            cells.pop(column, None)
        else:
            cells[column] = float(f"{value:.4g}")
        if not cells:
            del results[section][row]
        if not request.config.getoption("benchmark_disable"):
            path.parent.mkdir(exist_ok=True)
            path.with_suffix(".part").write_text(json.dumps(results, indent=1) + "\n")
            path.with_suffix(".part").replace(path)

    return save


@pytest.fixture
def confirming(record):
    """`with confirming(row, column):` notes a failure among the results, so that the report cannot hide it."""

    @contextmanager
    def watch(row, column):
        try:
            yield
        except Exception:
            record("failed", row, column, 1)
            raise
        record("failed", row, column, None)

    return watch
