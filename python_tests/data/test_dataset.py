import pytest
import torch
from torch.utils.data import DataLoader

from fastdet.data import DetectionDataset, collate, read_dataset
from fastdet.errors import FastdetError

from .writers import (
    CAT,
    DOG,
    voc_object,
    write_one,
    write_xml_folders,
)


@pytest.fixture
def split(tmp_path):
    return read_dataset(write_xml_folders(tmp_path)).splits["train"]


def fingerprint(sample):
    return tuple(tensor.numpy().tobytes() for tensor in sample)


def test_a_batch_has_the_operators_padded_form(split):
    images, boxes, labels = collate(list(DetectionDataset(split, 16)))
    assert (images.shape, images.dtype, boxes.dtype, labels.dtype) == (
        (3, 3, 16, 16),
        torch.uint8,
        torch.float32,
        torch.int64,
    )
    assert images.is_contiguous(memory_format=torch.channels_last)
    dog, cat, padding = [0.125, 0.125, 0.375, 0.625], [0.5, 0.25, 1, 1], [0, 0, 0, 0]
    assert boxes.tolist() == [[dog, cat], [cat, padding], [padding, padding]]
    assert labels.tolist() == [[1, 0], [0, -1], [-1, -1]]


def test_a_batch_of_backgrounds_has_one_padded_column(split):
    assert collate([DetectionDataset(split, 16, "ssd")[2]])[2].tolist() == [[-1]]


def test_difficult_objects_do_not_train(tmp_path):
    write_one(tmp_path, [voc_object(*CAT, extra="<difficult>1</difficult>"), DOG])
    assert DetectionDataset(read_dataset(tmp_path).splits["all"], 16)[0][2].tolist() == [1]


@pytest.mark.parametrize("augmentation", ["ssd", "yolo"])
def test_a_pair_index_depends_on_seed_epoch_and_index_alone(split, augmentation):
    twins = split.subset([0, 0])
    keys = [(0, 3, 0), (1, 3, 0), (0, 4, 0), (0, 3, 1)]
    state = torch.get_rng_state()
    first, again = (
        [fingerprint(DetectionDataset(twins, 32, augmentation, seed)[epoch, index]) for seed, epoch, index in keys]
        for _ in range(2)
    )
    assert first == again
    assert len(set(first)) == len(keys)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_and_epochs_never_repeat_an_augmentation(split, persistent):
    dataset = DetectionDataset(split.subset([0] * 4), 32, "yolo")
    dataset[0]  # Whatever state this leaves is inherited by every worker.
    loader = DataLoader(dataset, num_workers=2, collate_fn=collate, persistent_workers=persistent, timeout=60)
    assert len({fingerprint(batch) for _ in range(2) for batch in loader}) == 8


def test_an_integer_index_follows_torchs_seed(split):
    dataset, samples = DetectionDataset(split, 32, "yolo"), []
    for _ in range(2):
        torch.manual_seed(5)
        samples.append(fingerprint(dataset[0]))
    assert samples[0] == samples[1]


def test_a_function_can_augment(split):
    def left_half(image, boxes, labels, rng):
        return image[:, :32], boxes.tolist(), labels

    _, boxes, labels = DetectionDataset(split, 16, left_half)[0]
    assert (boxes.tolist(), labels.tolist()) == ([[0.25, 0.125, 0.75, 0.625]], [1])


def test_bad_arguments(split):
    with pytest.raises(FastdetError, match="choose from ssd, yolo"):
        DetectionDataset(split, 16, "mosaic")
    with pytest.raises(FastdetError, match=r"size must be a side .* got 0"):
        DetectionDataset(split, 0)
