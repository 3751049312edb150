import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which a plain clone does not have."""
    if "FASTDET_TEST_DATA" not in os.environ:
        pytest.skip("FASTDET_TEST_DATA is not set")
    return Path(os.environ["FASTDET_TEST_DATA"])
