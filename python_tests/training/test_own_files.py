"""What training and prediction write inside a data folder never becomes data."""

import pytest

import fastdet
from fastdet.data import read_dataset
from python_tests.data import writers


def write_bare_yolo(root, images="images", labels="labels"):
    writers.write_scenes(root, images + "/{split}-{stem}.jpg", labels + "/{split}-{stem}.txt", writers.yolo_rows)
    writers.write(root / "classes.txt", "dog\ncat\n")


def write_flat_yolo(root):
    write_bare_yolo(root, ".", ".")


def as_read(root):
    dataset = read_dataset(root)
    return {name: [record.path for record in split] for name, split in dataset.splits.items()}, dataset.problems


@pytest.mark.parametrize(
    ("write", "out"),
    [
        (write_bare_yolo, "runs/train"),
        (write_flat_yolo, "."),
        (writers.write_yolo, "run"),
        (writers.write_xml_folders, "run"),
        (writers.write_pascal_voc, "run"),
        (writers.write_coco, "run"),
    ],
)
def test_a_set_reads_the_same_with_a_run_and_predictions_inside(train, tmp_path, write, out):
    root = tmp_path / "data"
    write(root)
    before = as_read(root)

    train(root / out, root, epochs=1)
    writers.write_image(root / out / "curves.png")  # the fixture skips the plot
    assert as_read(root) == before

    predictor = fastdet.load(root / out)
    writers.write(root / "found/.gitkeep", "")
    counts = [fastdet.predict_files(predictor, root, root / name, coco=True).images for name in ("found", "again")]
    assert counts == [5, 5]
    assert as_read(root) == before


def test_a_folder_of_data_stays_data_when_predictions_are_written_to_it(train, run, tmp_path):
    root = tmp_path / "data"
    write_bare_yolo(root)
    writers.write_image(root / "images/curves.png")
    before = as_read(root)
    assert root / "images/curves.png" in before[0]["all"]

    train(epochs=1)
    fastdet.predict_files(fastdet.load(run), root / "images", root / "images", pictures=False)
    assert as_read(root) == before
