import base64
import io
import json
import os

import lxml.html
import numpy as np
import pytest
from PIL import Image

import fastdet
from fastdet.data import read_dataset
from fastdet.errors import FastdetError
from fastdet.evaluation import runs
from fastdet.evaluation.page import Subject, write_page
from fastdet.evaluation.scores import as_arrays, score_arrays
from fastdet.models import save_model
from fastdet.pixel_format import DEFAULT_PIXEL_FORMAT
from python_tests.colour_detector import colour_detector, save, save_coco_split, scene

NOTHING = {"boxes": [], "labels": [], "scores": []}


@pytest.fixture
def run(tmp_path):
    model = colour_detector()
    model.min_score = 0.25
    (tmp_path / "first").mkdir()
    save_model(model, tmp_path / "first/model.safetensors")
    return tmp_path / "first"


def page_of(folder, image, boxes, labels, classes, found, name="a.png"):
    """Of one image, without a model."""
    save(image, folder / name)
    height, width = image.shape[:2]
    rows = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / ([width, height] * 2)
    (folder / name).with_suffix(".txt").write_text(
        "".join(f"{label} {' '.join(map(str, row))}\n" for label, row in zip(labels, rows, strict=True))
    )
    (folder / "classes.txt").write_text("\n".join(classes), encoding="utf-8")
    split = read_dataset(folder).split("all")
    found, truths, names = as_arrays([found], split)
    subject = Subject("/runs/<i>", str(folder), "all", split, DEFAULT_PIXEL_FORMAT)
    write_page(folder / "index.html", subject, score_arrays(found, truths, names, 0.5), found, truths)
    return lxml.html.parse(folder / "index.html")


def cells(page, kind):
    return [[cell.text_content() for cell in row] for row in page.xpath(f"//{kind}//tbody/tr")]


def test_a_run_is_scored_at_its_own_threshold_and_reported(run, tmp_path):
    data = save_coco_split(tmp_path / "data/val", 3).parent
    scores = fastdet.evaluate(run, data, report=tmp_path / "new/report")
    assert (scores.threshold, scores.precision, scores.recall, scores.per_class["red"].f1) == (0.25, 1, 0.5, 1)
    assert os.listdir(tmp_path / "new/report") == ["index.html"]
    page = lxml.html.parse(tmp_path / "new/report/index.html")
    assert page.findtext(".//title") == "first on data"
    assert cells(page, "*[@id='confusion']") == [
        ["red", "3", "", ""],
        ["green", "", "", "3"],
        ["background", "", "", ""],
    ]
    assert [row[:7] for row in cells(page, "*[@id='classes']")] == [
        ["green", "3", "3", "0", "0.000", "0.000", "0.000"],
        ["red", "3", "0", "0", "1.000", "1.000", "1.000"],
    ]
    assert page.xpath("//h3//text()") == ["val/0.png", "val/1.png", "val/2.png"]
    missed = page.xpath("//rect[@class='box missed']")[0]
    assert [float(missed.get(key)) for key in ("x", "y", "width", "height")] == [0, 202.5, 135, 67.5]  # of 540 x 270
    assert page.xpath("//g[@class='overall']/circle/@*") == ["230.0", "0.0", "5"]  # recall 0.5 of 460, precision 1
    assert all(link.startswith(("#", "data:image/jpeg")) for link in page.xpath("//@href | //@src"))
    assert str(tmp_path) not in lxml.html.tostring(page, encoding="unicode")
    assert fastdet.evaluate(run, data, threshold=0.1, min_score=0.3).threshold == 0.3


def test_bad_outputs_are_refused_before_the_model_is_loaded(run, tmp_path, monkeypatch):
    data = save_coco_split(tmp_path / "data/val", 1)
    fastdet.evaluate(run, data, report=tmp_path)
    fastdet.evaluate(run, data, report=tmp_path, overwrite=True)
    monkeypatch.setattr(runs, "Predictor", None)
    for options, message in [
        ({"report": tmp_path}, "already exists"),
        ({"report": tmp_path / "index.html"}, "Cannot make the folder"),
        ({"coco_results": data / "annotations.json", "overwrite": True}, "holds labels"),
        ({"threshold": 50}, "must lie in 0..1"),
    ]:
        with pytest.raises(FastdetError, match=message):
            fastdet.evaluate(run, data, **options)
    assert json.loads((data / "annotations.json").read_text())["annotations"]


def test_names_stay_text(tmp_path):
    classes = ["</title></text><script>x</script>", '" onclick="x', "{{ 7*7 }} $a$ &amp; كلب", "background"]
    boxes = np.array([[40 * column, 20, 40 * column + 30, 60] for column in range(4)])
    found = {"boxes": boxes, "labels": [1, 2, 3, 0], "scores": [0.9] * 4}
    page = page_of(tmp_path, scene(), boxes, range(4), classes, found, os.fsdecode(b"<b onclick=x>\xe9.png"))
    assert page.xpath("//script | //@onclick | //h1//i | //h3//b") == []
    assert [row[0] for row in cells(page, "*[@id='classes']")] == classes
    assert page.xpath("//h3//text()") == ["<b onclick=x>\\udce9.png"]


def test_a_perfect_model_and_a_blind_one_of_one_class(tmp_path):
    boxes = np.array([[8, 8, 40, 40]])
    perfect = page_of(tmp_path, scene(), boxes, [0], ["a"], {"boxes": boxes, "labels": [0], "scores": [1]})
    assert perfect.xpath("//*[@id='worst']/p/text()") == ["No image has a mistake."]
    blind = page_of(tmp_path, scene(), boxes, [0], ["a"], NOTHING)
    assert cells(blind, "*[@id='confusion']") == [["a", "", "1"], ["background", "", ""]]


def test_a_thousand_classes_in_a_crowd_make_a_small_page_that_loses_no_count(tmp_path):
    boxes = np.array([[x, y, x + 9, y + 9] for x in range(0, 500, 10) for y in range(0, 400, 10)])
    labels = np.arange(2000) % 1000
    found = {"boxes": boxes, "labels": np.where(labels < 500, labels, labels - 1), "scores": np.linspace(1, 0.6, 2000)}
    noise = np.random.default_rng(0).integers(0, 256, (750, 800, 3), dtype=np.uint8)
    page = page_of(tmp_path, noise, boxes, labels, [f"c{label}" for label in range(1000)], found, "a.bmp")
    matrix = cells(page, "*[@id='confusion']")
    assert (len(matrix), matrix[20][0], len(cells(page, "*[@id='classes']"))) == (22, "980 more", 1000)
    assert sum(int(cell.replace(",", "") or 0) for row in matrix for cell in row[1:]) == 2000
    assert len(page.xpath("//rect[starts-with(@class, 'box')]")) == 600
    assert (tmp_path / "index.html").stat().st_size < 900_000


def test_small_mistakes_in_a_large_image_are_shown_close_up(tmp_path):
    image = np.zeros((2000, 3000, 3), np.uint8)
    boxes = np.array([[100, 100, 120, 120], [2500, 1500, 2520, 1520], [2600, 1500, 2620, 1520]])
    image[1500:1520, 2500:2520] = 255
    page = page_of(tmp_path, image, boxes, [0] * 3, ["car"], NOTHING, "a.jpg")
    shown = [
        [int(float(box.get(key))) for key in ("x", "y", "width")] for box in page.xpath("//rect[@class='box missed']")
    ]
    assert [width for *_, width in shown] == [20, 20]
    picture = Image.open(io.BytesIO(base64.b64decode(page.xpath("//image/@href")[0].partition(",")[2])))
    assert [picture.getpixel((x + 10, y + 10))[0] > 200 for x, y, _ in sorted(shown)] == [True, False]
