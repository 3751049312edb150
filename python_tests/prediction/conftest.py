import pytest

from fastdet.prediction import Predictor
from python_tests.colour_detector import colour_detector


@pytest.fixture(scope="module")
def predictor():
    return Predictor(colour_detector(), precision="float32", batch_size=3)
