import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when its kernels are defined, so it must be set before any test imports them.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# The libraries that the tests compare with must contact no one, install nothing and leave the user's settings alone.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": tempfile.gettempdir()}
# Ultralytics would hold the processes that are started after its import to one thread, and sums depend on the threads.
os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))

# MKL can give one thread low-accuracy results when several make a function's first call together (pytorch#188792).
for function in (torch.exp, torch.log, torch.sqrt):
    function(torch.ones(1))
    function(torch.ones(1, dtype=torch.float64))

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--backends", help="run only the operator tests of these comma-separated backends")
    parser.addoption("--family", help="run only the operator tests of this family, generic ones included")
    parser.addoption("--cases", type=int, default=1, help="multiply the number of random operator cases")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", str(report.longrepr)
    return report


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which a plain clone does not have."""
    if "FASTDET_TEST_DATA" not in os.environ:
        pytest.skip("FASTDET_TEST_DATA is not set")
    return Path(os.environ["FASTDET_TEST_DATA"])
