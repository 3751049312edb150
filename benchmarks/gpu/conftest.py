import pytest
import torch

from benchmarks.conftest import RESULTS, describe_setting


@pytest.fixture(scope="session")
def destination(request):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    import triton

    setting = describe_setting(request.config)
    setting["versions"] |= {"cuda": torch.version.cuda, "triton": triton.__version__}
    return RESULTS / "gpu.json", {"gpu": torch.cuda.get_device_name(), **setting}
