"""What training and prediction write inside a data folder never becomes data."""

import pytest

import fastdet
from fastdet import evaluation
from fastdet.data import read_dataset
from fastdet.preview import draw_samples
from fastdet.training.curves import plot_curves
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
    plot_curves([], root / out / "curves.png")  # the fixture skips the plot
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


def test_our_pictures_are_no_data_under_any_name(train, run, tmp_path):
    root = tmp_path / "data"
    write_flat_yolo(root)
    before = as_read(root)
    train(run, root, epochs=1)
    draw_samples(read_dataset(root).splits["all"], tmp_path / "sheet.jpg")
    (tmp_path / "sheet.jpg").rename(root / "photo.jpg")
    evaluation.plot_curves(fastdet.evaluate(run, root, "all"), root / "curves.png")
    fastdet.predict_files(fastdet.load(run), writers.write_image(tmp_path / "new.webp"), root)
    assert as_read(root) == before
    assert read_dataset(root).totals.images.left_out == {"was drawn by fastdet": 3}


def test_the_unmarked_outputs_of_earlier_releases_are_no_data(tmp_path):
    write_flat_yolo(tmp_path)
    before = as_read(tmp_path)
    for name in ("settings.json", "log.csv", "found/.fastdet-predictions"):
        writers.write(tmp_path / name, "{}")
    for name in ("curves.png", "found/more/train-a.jpg"):
        writers.write_image(tmp_path / name)
    assert as_read(tmp_path) == before
