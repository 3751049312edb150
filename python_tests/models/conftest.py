import pytest
import torch

from python_tests.models.small import BUILDERS


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BUILDERS)
def model(request, _seeded):
    return BUILDERS[request.param](["cat", "Dog", "née"]).eval()
