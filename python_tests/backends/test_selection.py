import os
import subprocess
import sys
import threading

import pytest
import torch

import fastdet
from fastdet.backends import backend_problems, selection
from fastdet.ops.core.dispatch import OPERATORS
from python_tests.ops.support import ssd_case

CALL = "import fastdet.ops, torch; call = lambda: fastdet.ops.nms(torch.ones(1, 4), torch.ones(1), 0.5).tolist();"


def run_python(code, **environment):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | environment
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


def test_the_cpu_default_is_native():
    assert selection.default_backend("cpu") == "cpu"
    assert {"cpu", "reference"} <= set(fastdet.available_backends())


def test_without_a_gpu_all_is_silent_and_light():
    heavy = "{'cv2', 'triton', 'timm', 'torchvision', 'torch._dynamo'} & set(sys.modules)"
    report = "print(fastdet.available_backends(), fastdet.backends.backend_problems()['cuda'])"
    result = run_python(f"{CALL} import sys; print(call(), {heavy}); {report}", CUDA_VISIBLE_DEVICES="")
    assert result.stderr == ""
    assert result.stdout.startswith("[0] set()\n['cpu', 'reference'] torch ")


def test_falling_back_warns_once_with_the_cure():
    result = run_python(f"{CALL} fastdet.backends.native.PACKAGE /= 'nowhere'; print(call(), call())")
    assert result.stdout == "[0] [0]\n"
    assert result.stderr.count("slower reference backend") == 1
    assert "Install GCC or Clang" in result.stderr


def test_the_environment_forces_a_backend():
    result = run_python(f"{CALL} call()", FASTDET_BACKEND="cuda", CUDA_VISIBLE_DEVICES="")
    assert "fastdet's cuda backend cannot run: torch " in result.stderr


def test_a_forced_backend_that_cannot_run_raises():
    with (
        pytest.raises(ValueError, match=r"one of cpu, cuda, triton, reference.*got 'fast'"),
        fastdet.use_backend("fast"),
    ):
        pass
    with fastdet.use_backend("cpu"), pytest.raises(RuntimeError, match="cannot run tensors on meta"):
        fastdet.ops.box_iou(torch.ones(1, 4, device="meta"), torch.ones(1, 4, device="meta"))
    assert backend_problems()["cpu"] is None


def test_other_devices_get_the_reference():
    assert selection.default_backend("mps") == "reference"


def test_forcing_stays_in_its_thread():
    seen = []
    with fastdet.use_backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(selection.forced_backend.get()))
        thread.start()
        thread.join()
        seen.append(selection.forced_backend.get())
    assert [*seen, selection.forced_backend.get()] == [None, "reference", None]


def test_the_gradient_uses_the_backend_of_its_forward_pass():
    offsets, *others = ssd_case(1, 9, 2, 2)
    with fastdet.use_backend("reference"):
        loss = sum(fastdet.ops.multibox_loss(offsets.requires_grad_(), *others))
    with torch.profiler.profile() as profile:
        loss.backward()
    operators = {event.name for event in profile.events()}
    assert "aten::softmax" in operators
    assert "fastdet_native::multibox_loss_backward" not in operators


@pytest.fixture
def flaky(monkeypatch, request):
    """The CPU's first choice is a backend that raises the errors in this list, one a call, and then works."""
    errors, name = [], request.node.name

    def kernel(*_):
        if errors:
            raise errors.pop()
        return name

    monkeypatch.setitem(selection.LOADERS, name, lambda: selection.Backend(lambda *_: kernel, ("cpu",), "Rebuild"))
    monkeypatch.setitem(selection.FASTEST_FIRST, "cpu", (name, "reference"))
    monkeypatch.setattr(selection, "_warned_of", set())
    monkeypatch.setattr(OPERATORS["box_iou"], "kernels", selection.Kernels("fastdet.ops.iou", "box_iou"))
    return name, errors


def call():
    return fastdet.ops.box_iou(torch.ones(1, 4), torch.ones(1, 4))


def test_a_backend_that_keeps_failing_is_passed_over_and_seldom_tried(flaky):
    name, errors = flaky
    errors += [RuntimeError("no kernel image")] * 100
    with pytest.warns(UserWarning, match=r"slower reference backend.*no kernel image.*Rebuild") as warned:
        assert all(call().item() == 0 for _ in range(500))
    assert (len(warned), len(errors)) == (1, 90)
    assert name not in fastdet.available_backends()
    with fastdet.use_backend(name), pytest.raises(RuntimeError, match=r"backend cannot run.*Rebuild"):
        call()


def test_a_passing_failure_is_not_remembered(flaky):
    name, errors = flaky
    errors.append(RuntimeError("the device is busy"))
    with pytest.warns(UserWarning, match="slower reference backend"):
        assert call().item() == 0
    assert call() == name


def test_running_out_of_memory_in_the_trial_changes_no_backend(flaky):
    name, errors = flaky
    errors.append(RuntimeError("CUDA error: out of memory"))
    with pytest.raises(torch.OutOfMemoryError):
        call()
    assert call() == name


def test_rocm_users_are_not_told_to_install_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(RuntimeError, match=r"for NVIDIA GPUs, and fastdet has none for AMD's \(ROCm\)$"):
        selection.LOADERS["cuda"]()
