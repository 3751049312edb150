import pytest
import torch

from fastdet import hardware
from fastdet.errors import FastdetError

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta"])
def test_an_unusable_device_is_named(name):
    with pytest.raises(FastdetError, match=name):
        hardware.choose_device(name)


@pytest.mark.parametrize(("has_bfloat16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_gets_bfloat16_only_with_its_instructions(monkeypatch, has_bfloat16, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    assert hardware.choose_dtype(CPU, "auto") == dtype


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_autocast_gives_the_named_precision(precision):
    with hardware.autocast(CPU, hardware.choose_dtype(CPU, precision)):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == getattr(torch, precision)


def test_an_unknown_precision_lists_the_choices():
    with pytest.raises(FastdetError, match="bfloat16"):
        hardware.choose_dtype(CPU, "half")
