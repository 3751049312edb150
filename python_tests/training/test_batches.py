from itertools import chain, islice

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet.data import DetectionDataset
from fastdet.training.batches import training_keys
from fastdet.training.distributed import ProcessGroup
from python_tests.data.splits import split_of

CPU = torch.device("cpu")


def blank_images(count):
    return DetectionDataset(split_of([(8, 8, [])] * count), 8)


def steps(count, images, batch_size, first=0, rank=0, size=1):
    return list(islice(training_keys(blank_images(images), batch_size, 7, first, ProcessGroup(CPU, rank, size)), count))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(images=st.integers(1, 20), batch_size=st.integers(3, 9), first=st.integers(0, 20))
def test_the_stream_is_whole_resumable_and_shared_out(images, batch_size, first):
    whole = steps(30, images, batch_size)
    assert {len(batch) for batch in whole} == {batch_size}
    assert sorted(list(chain(*whole))[: 2 * images]) == [(number, i) for number in (0, 1) for i in range(images)]
    assert steps(30 - first, images, batch_size, first) == whole[first:]
    shares = [steps(30, images, batch_size, rank=rank, size=3) for rank in range(3)]
    assert [sorted(chain(*parts)) for parts in zip(*shares, strict=True)] == [sorted(batch) for batch in whole]


def test_each_pass_has_its_own_order():
    first, second = ([index for _, index in batch] for batch in steps(2, 20, 20))
    assert sorted(first) != first != second
