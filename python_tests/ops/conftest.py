"""One suite for all backends: a test that takes `ops` runs on each of them."""

import importlib.util
import os

import pytest
import torch

import fastdet
from python_tests.cuda_emulation import install_emulated_backend
from python_tests.ops.support import BackendOps

INSTRUCTION_SETS = ("avx512", "avx2", "baseline")
BACKENDS = ("reference", *(f"cpu-{name}" for name in INSTRUCTION_SETS), "triton", "cuda", "emulated")


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--backends"):
        params = {item: getattr(item, "callspec", None) and item.callspec.params.get("ops") for item in items}
        items[:] = [item for item in items if str(params[item]).split("-")[0] in chosen.split(",")]
    if family := config.getoption("--family"):
        specs = importlib.import_module(f"python_tests.ops.{family}.spec").SPECS
        names = {item: getattr(item, "callspec", None) and item.callspec.params.get("name") for item in items}
        items[:] = [item for item in items if item.path.parent.name == family or str(names[item]) in specs]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def ops(request, monkeypatch):
    name, _, instruction_set = request.param.partition("-")
    if name == "cpu":
        # A missing native build must fail here, not skip.
        native = importlib.import_module("fastdet._native")
        if instruction_set not in native.instruction_sets():
            pytest.skip(f"this machine lacks {instruction_set}")
        native.use_instruction_set(instruction_set)
    elif name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    elif name == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    elif name == "emulated":
        install_emulated_backend(request.config, monkeypatch)
    interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    device = "cuda" if name in ("cuda", "triton") and not interpreted else "cpu"
    with fastdet.use_backend(name):
        yield BackendOps(name, device, slow=interpreted or name == "emulated")
    if name == "cpu":
        native.use_instruction_set(native.instruction_sets()[0])


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """Triton's interpreter spends a third of its time patching its language anew for each device function's call."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not importlib.util.find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        package = function.__module__ if function.__module__.startswith("triton") else "ours"
        if package not in patched:
            patched.add(package)
            return patch_language(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield
