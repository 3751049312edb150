import os
from collections import Counter
from unittest import mock

import pytest
import torch

import fastdet


@pytest.fixture(autouse=True)
def contained(monkeypatch):
    """Ultralytics would fetch a font even when offline, and it changes the environment and torch's threads."""
    ultralytics = pytest.importorskip("ultralytics")
    ultralytics.settings.update(sync=False)
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda font: None)
    threads = torch.get_num_threads()
    with mock.patch.dict(os.environ), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def calls(monkeypatch):
    """How often each operator has run since the counter was last cleared."""
    counts = Counter()
    for name in ("task_aligned_loss", "multiclass_nms"):
        operator = getattr(fastdet.ops, name)

        def counted(*arguments, name=name, operator=operator, **options):
            counts[name] += 1
            return operator(*arguments, **options)

        monkeypatch.setattr(fastdet.ops, name, counted)
    return counts
