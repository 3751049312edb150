import contextlib
import io
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from fastdet.errors import FastdetError
from fastdet.evaluation import score_detections
from fastdet.prediction import Prediction

A, B, FAR = [0, 0, 10, 10], [20, 20, 30, 30], [70, 70, 80, 80]


def found(*boxes, labels=None):
    """Detections in order of falling score."""
    return {"boxes": list(boxes), "scores": np.linspace(0.9, 0.1, len(boxes)), "labels": labels or [0] * len(boxes)}


def truths(*boxes, labels=None, **flags):
    return {"boxes": list(boxes), "labels": labels or [0] * len(boxes), **flags}


def test_hit_miss_hit_by_hand():
    scores = score_detections([found(A, FAR, B)], [truths(A, B)], ["cat"])
    curve = scores.per_class["cat"].curve
    assert curve.precision == pytest.approx([1, 1 / 2, 2 / 3])
    assert curve.recall == pytest.approx([1 / 2, 1 / 2, 1])
    assert scores.voc_map == pytest.approx(1 / 2 + 1 / 2 * 2 / 3)
    assert scores.voc_map_11point == pytest.approx((6 + 5 * 2 / 3) / 11)
    assert [scores.ap, scores.ap50] == pytest.approx([(51 + 50 * 2 / 3) / 101] * 2)


def test_recall_of_exactly_three_tenths_reaches_the_fourth_point():
    boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(10)]
    assert score_detections([found(*boxes[:3])], [truths(*boxes)], ["cat"]).voc_map_11point == pytest.approx(4 / 11)


def test_the_first_object_of_the_first_image_can_be_hit():
    scores = score_detections([found(A)], [truths(A)], ["cat"])
    assert (scores.ap, scores.voc_map) == pytest.approx((1, 1))


def test_a_second_detection_of_an_object_is_a_miss():
    assert score_detections([found(A, A, B)], [truths(A, B)], ["cat"]).voc_map == pytest.approx(5 / 6)


@pytest.mark.parametrize(("box", "expected"), [([0, 0, 10, 5], 1), ([0, 0, 10, 4.99], 0)])
def test_an_iou_of_one_half_is_a_hit(box, expected):
    scores = score_detections([found(box)], [truths(A)], ["cat"])
    assert (scores.ap50, scores.voc_map) == pytest.approx((expected, expected))


@pytest.mark.parametrize("flag", ["difficult", "iscrowd"])
@pytest.mark.parametrize("boxes", [[A], [B, B, A]])
def test_difficult_objects_and_crowds_are_neither_hit_nor_miss(flag, boxes):
    scores = score_detections([found(*boxes)], [truths(A, B, **{flag: [False, True]})], ["cat"])
    assert (scores.ap, scores.voc_map) == pytest.approx((1, 1))
    assert scores.per_class["cat"].objects == 1


def test_a_crowd_excuses_small_detections_inside_it_but_takes_no_hit_away():
    objects = truths([0, 0, 10, 12], [0, 0, 50, 50], iscrowd=[0, 1])
    assert score_detections([found(B, A)], [objects], ["cat"]).voc_map == 1


def test_no_detections_score_zero():
    scores = score_detections([found()], [truths(A)], ["cat"])
    assert (scores.ap, scores.ap50, scores.voc_map, scores.voc_map_11point) == (0, 0, 0, 0)


def test_no_objects_leave_every_figure_undefined():
    scores = score_detections([found(A)], [truths()], ["cat"])
    assert set(scores.coco.values()) == {None}
    assert scores.per_class == {}


def test_classes_without_objects_stay_out_of_the_mean_and_nothing_is_printed(capfd):
    scores = score_detections([found(A, B, labels=[0, 2])], [truths(B, labels=[2])], ["cat", "cow", "dog"])
    report = json.loads(json.dumps(scores.to_dict(), allow_nan=False))
    assert (report["ap"], report["voc_map"], report["ap_large"]) == (pytest.approx(1), 1, None)
    assert list(report["per_class"]) == ["dog"]
    assert capfd.readouterr() == ("", "")


def test_tensors_of_any_float_type_are_accepted():
    boxes = torch.tensor([A], dtype=torch.bfloat16, requires_grad=True)
    detections = {"boxes": boxes, "scores": torch.ones(1).half(), "labels": torch.tensor([0])}
    assert score_detections([detections], [truths(A)], ["cat"]).voc_map == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[0, 0, 1]]}, "must be [N, 4]"),
        ({"boxes": [[5, 5, 2, 2]]}, "must be corners"),
        ({"scores": [float("nan")]}, "NaN"),
        ({"scores": [0.5, 0.4]}, "one per box"),
        ({"labels": [1]}, "labels must be 0 to 0"),
        ({"labels": ["cat"]}, "not an array of numbers"),
    ],
)
def test_bad_detections_are_refused_with_their_image(change, message):
    with pytest.raises(FastdetError, match=r"detections\[1\].*" + re.escape(message)):
        score_detections([found(A), found(A) | change], [truths(A), truths(A)], ["cat"])


def test_lists_of_different_lengths_are_refused():
    with pytest.raises(FastdetError, match="for 1 images and truths for 2"):
        score_detections([found(A)], [truths(A), truths(B)], ["cat"])


def score_coco_files(annotations, results):
    category_ids = sorted(category["id"] for category in annotations["categories"])

    def per_image(rows, **keys):
        for image_id in sorted(image["id"] for image in annotations["images"]):
            mine = [row for row in rows if row["image_id"] == image_id]
            yield {
                "boxes": [[x, y, x + w, y + h] for x, y, w, h in (row["bbox"] for row in mine)],
                "labels": [category_ids.index(row["category_id"]) for row in mine],
                **{ours: [row[theirs] for row in mine] for ours, theirs in keys.items()},
            }

    objects = list(per_image(annotations["annotations"], iscrowd="iscrowd", area="area"))
    return score_detections(list(per_image(results, scores="score")), objects, [str(id_) for id_ in category_ids])


def random_coco_case(seed):
    """Whole-pixel boxes and coarse scores, so that ties and exact thresholds occur; over 100 detections a class too."""
    rng = np.random.default_rng(seed)
    objects, results = [], []
    for image_id in range(1, 7):
        for _ in range(rng.integers(0, 8)):
            box = np.concatenate([rng.integers(0, 100, 2), rng.integers(8, 150, 2)])
            where = {"image_id": image_id, "category_id": int(rng.integers(1, 4))}
            facts = {"id": len(objects) + 1, "area": 0.8 * box[2] * box[3], "iscrowd": int(rng.random() < 0.15)}
            objects.append({**where, **facts, "bbox": box.tolist()})
            for _ in range(rng.choice([0, 1, 3, 120], p=[0.2, 0.4, 0.35, 0.05])):
                guess = {"bbox": (box + rng.integers(-7, 8, 4)).tolist(), "score": round(rng.random(), 1)}
                results.append(where | guess | ({"category_id": int(rng.integers(1, 5))} if rng.random() < 0.1 else {}))
    images, categories = [{"id": id_} for id_ in range(1, 7)], [{"id": id_} for id_ in range(1, 5)]
    return {"info": {}, "images": images, "categories": categories, "annotations": objects}, results


@pytest.mark.parametrize("seed", range(20))
def test_coco_figures_equal_pycocotools(seed):
    coco, cocoeval = pytest.importorskip("pycocotools.coco"), pytest.importorskip("pycocotools.cocoeval")
    annotations, results = random_coco_case(seed)
    ours = [-1 if value is None else value for value in score_coco_files(annotations, results).coco.values()]
    with contextlib.redirect_stdout(io.StringIO()):
        objects = coco.COCO()
        objects.dataset = annotations
        objects.createIndex()
        oracle = cocoeval.COCOeval(objects, objects.loadRes(results), "bbox")
        oracle.evaluate()
        oracle.accumulate()
        oracle.summarize()
    assert ours == pytest.approx(list(oracle.stats), abs=1e-12)


def test_the_published_coco_answer(real_data):
    folder = real_data / "eval_coco"
    scores = score_coco_files(
        json.loads((folder / "instances_val2014_100.json").read_text()),
        json.loads((folder / "instances_val2014_fakebbox100_results.json").read_text()),
    )
    published = re.findall(r"\] = (\S+)", (folder / "val2014_fake_eval_res.txt").read_text().split("type=bbox")[1])
    assert [f"{value:.3f}" for value in scores.coco.values()] == published[:12]


def test_the_published_voc_answer(real_data):
    def read(folder):
        files = sorted((real_data / "eval_cartucho/ground-truth").glob("*.txt"))
        paths = [real_data / "eval_cartucho" / folder / file.name for file in files]
        return [[line.split() for line in path.read_text().splitlines()] if path.exists() else [] for path in paths]

    objects, results = read("ground-truth"), read("detection-results")
    classes = sorted({row[0] for rows in objects + results for row in rows})

    def fields(rows):
        corners = np.array([row[-4:] for row in rows], dtype=float).reshape(-1, 4) - [1, 1, 0, 0]
        return {"boxes": corners, "labels": [classes.index(row[0]) for row in rows]}

    detections = [fields(rows) | {"scores": [float(row[1]) for row in rows]} for rows in results]
    assert f"{score_detections(detections, [fields(rows) for rows in objects], classes).voc_map:.2%}" == "31.05%"


def test_the_best_f1_and_its_threshold_by_hand():
    a, b, far = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]
    detections = {"boxes": [a, far, b, far, far], "scores": [0.9, 0.8, 0.6, 0.4, 0.3], "labels": [0, 1, 0, 0, 0]}
    # The miss of a class without objects counts too: 2 hits in 3 detections, of 2 objects.
    assert score_detections([detections], [truths(a, b)], ["a", "b"]).curve.best_f1() == pytest.approx((0.8, 0.5))
    tied = detections | {"scores": [0.9, 0.6, 0.6, 0.6, 0.6]}
    assert score_detections([tied], [truths(a, b)], ["a", "b"]).curve.best_f1() == pytest.approx((2 / 3, 0.75))
    assert score_detections([found(far)], [truths(a)], ["a"]).curve.best_f1() is None


def test_boxes_in_0_to_1_beside_pixels_are_refused():
    pixels, fractions = [30, 40, 90, 100], [0.3, 0.4, 0.9, 1.02]
    with pytest.raises(FastdetError, match=r"detections' boxes are in 0\.\.1.*pixels"):
        score_detections([found(fractions)], [truths(pixels)], ["a"])
    with pytest.raises(FastdetError, match=r"truths' boxes are in 0\.\.1"):
        score_detections([found(pixels)], [truths(fractions)], ["a"])
    assert score_detections([found(fractions)], [truths(fractions)], ["a"]).voc_map == 1
    assert score_detections([found(pixels, [0] * 4, [0] * 4)], [truths(pixels)], ["a"]).voc_map == 1


MEMORY_SCRIPT = """
import resource, numpy as np, fastdet
corners = np.random.default_rng(0).random((1000, 2)) * 3000
image = {"boxes": np.hstack([corners, corners + 30]), "labels": np.zeros(1000), "scores": corners[:, 0]}
for count in (2, 30):
    fastdet.score_detections([image] * count, [image] * count, ["a"])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the unit of ru_maxrss is Linux's")
def test_scoring_holds_one_images_overlaps_at_a_time():
    few, many = map(int, subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT]).split())
    assert (many - few) >> 10 < 100  # MB; each image's matrix has 8


def test_a_predictors_results_against_truths_in_fractions_are_refused():
    boxes, scores, labels = torch.tensor([B], dtype=torch.float32), torch.ones(1), torch.zeros(1, dtype=torch.int64)
    prediction = Prediction(boxes, scores, labels, ["cat"], (100, 100), None, None, capped=False, best_score=1.0)
    with pytest.raises(FastdetError, match=r"truths' boxes are in 0\.\.1"):
        score_detections([prediction], [truths([0.2, 0.2, 0.3, 0.3])], ["cat"])
