import numpy as np
import pytest

from fastdet.data import DatasetError, read_dataset

from .writers import (
    CAT,
    DOG,
    SCENES,
    causes,
    coco_document,
    cvat_box,
    cvat_xml,
    scenes_of,
    voc_object,
    write,
    write_cvat,
    write_image,
    write_json,
    write_one,
    write_scenes,
)


def read_shapes(root, *shapes, **options):
    write_image(root / "images/a.jpg")
    write(root / "annotations.xml", cvat_xml({"default": {"a": shapes}}, **options))
    return read_dataset(root)


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ('<polygon label="dog" points="8,9;24.0,4;10,20"/>', (8, 4, 24, 20)),
        ('<mask label="dog" rle="0, 256" left="8" top="4" width="16" height="16"/>', (8, 4, 24, 20)),
        ('<ellipse label="dog" cx="30" cy="16" rx="10" ry="5"/>', (20, 11, 40, 21)),
        # At 45 degrees, both half sides are the root of (7 * 7 + 1 * 1) / 2.
        ('<ellipse label="dog" cx="30" cy="16" rx="7" ry="1" rotation="45"/>', (25, 11, 35, 21)),
    ],
)
def test_each_shape_gives_the_box_around_it(tmp_path, shape, box):
    np.testing.assert_allclose(read_shapes(tmp_path, shape).splits["all"].boxes, [box], atol=1e-5)


def turned_in_xml(root, box, degrees):
    return read_shapes(root, cvat_box("dog", box, f'rotation="{degrees}"'))


def turned_in_voc(root, box, degrees):
    extra = f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    return read_dataset(write_one(root, [voc_object("dog", box, extra)]))


def turned_in_coco(root, box, degrees):
    document = coco_document({"a": [("dog", box)]})
    document["annotations"][0] |= {"segmentation": [], "attributes": {"occluded": False, "rotation": degrees}}
    write_image(root / "a.jpg")
    return read_dataset(write_json(root / "labels.json", document))


@pytest.mark.parametrize("export", [turned_in_xml, turned_in_voc, turned_in_coco])
@pytest.mark.parametrize(
    ("degrees", "box"),
    # The last has a sine of 0.6, so the 20x10 box spans 16 + 6 by 12 + 8.
    [(0.0, (20, 11, 40, 21)), (90.0, (25, 6, 35, 26)), (360 - 36.869897646, (19, 6, 41, 26))],
)
def test_a_rotated_box_is_read_as_the_box_around_it(tmp_path, export, degrees, box):
    np.testing.assert_allclose(export(tmp_path, (20, 11, 40, 21), degrees).splits["all"].boxes, [box], atol=1e-5)


@pytest.mark.parametrize("export", [turned_in_voc, turned_in_coco])
def test_an_attribute_of_words_is_no_rotation(tmp_path, export):
    assert scenes_of(export(tmp_path, DOG[1], "left")) == {"all": {"a": [DOG]}}


def test_labels_keep_their_order_and_other_shapes_are_counted(tmp_path):
    others = '<polyline label="dog" points="1,1;9,9"/>', '<tag label="dog"/>'
    dataset = read_shapes(tmp_path, CAT, *others, classes=("dog", "bird", "cat"))
    assert (dataset.classes, scenes_of(dataset)) == (("dog", "bird", "cat"), {"all": {"a": [CAT]}})
    assert dataset.totals.boxes.left_out == {"is a kind of shape without an area": 1}
    assert "annotations.xml:4: a shape of 'dog'" in causes(dataset)


def test_subsets_of_any_name_find_their_own_images(tmp_path):
    subsets = {"test_tube": {"a": [DOG]}, "beaker": {"a": [CAT]}}
    write(tmp_path / "annotations.xml", cvat_xml(subsets))
    dataset = read_dataset(write_scenes(tmp_path, "images/{split}/{stem}.jpg", scenes=subsets))
    assert scenes_of(dataset) == subsets
    assert [split[0].path.parent.name for split in dataset.splits.values()] == list(subsets)


def test_the_file_may_be_the_path(tmp_path):
    assert scenes_of(read_dataset(write_cvat(tmp_path) / "annotations.xml")) == SCENES


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        (cvat_box("dog", (1, 2, "x", 4)), ":3: `xbr` of a <box> must be a number, but is 'x'"),
        ('<star label="dog"/>', ":3: the shape 'star' is unknown"),
        (cvat_box("", DOG[1]), ":3: a <box> has no label"),
        ('</image><track label="dog"/><image>', ': has the tracks of a video; export it as "CVAT for images"'),
    ],
)
def test_broken_files_name_their_cause(tmp_path, shape, cause):
    with pytest.raises(DatasetError, match=rf"annotations\.xml{cause}"):
        read_shapes(tmp_path, shape)
