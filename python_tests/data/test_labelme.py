import pytest

from fastdet.data import DatasetError, read_dataset

from .writers import CAT, DOG, causes, labelme_document, scenes_of, write, write_image, write_json


@pytest.fixture
def read(tmp_path):
    write_image(tmp_path / "a.jpg")

    def read_shapes(*shapes):
        write_json(tmp_path / "a.json", labelme_document([], "a.jpg") | {"shapes": shapes})
        return read_dataset(tmp_path)

    return read_shapes


def shape(kind, *points, label="dog", **fields):
    return {"label": label, "shape_type": kind, "points": points, **fields}


@pytest.mark.parametrize(
    ("drawn", "box"),
    [
        (shape(" Rectangle", [24, 20], [8, 4]), (8, 4, 24, 20)),
        (shape("rectangle", [8, 4], [24, 4], [24, 20], [8, 20]), (8, 4, 24, 20)),
        (shape("polygon", [8, 9], [24, 4], [10, 20]), (8, 4, 24, 20)),
        ({"label": "dog", "points": [[8, 9], [24, 4], [10, 20]]}, (8, 4, 24, 20)),
        (shape("circle", [20, 16], [23, 20]), (15, 11, 25, 21)),
        (shape("mask", [8, 4], [23, 19], mask="iVBOR"), (8, 4, 24, 20)),
        (shape("oriented_rectangle", [16, 4], [24, 12], [16, 20], [8, 12]), (8, 4, 24, 20)),
    ],
)
def test_each_shape_gives_the_box_around_it(read, drawn, box):
    dataset = read(drawn)
    assert (scenes_of(dataset), dataset.problems) == ({"all": {"a": [("dog", box)]}}, ())


def test_polygons_of_one_label_and_group_are_one_object_but_rectangles_are_not(read):
    left, right = ([1, 1], [5, 1], [5, 5]), ([20, 9], [30, 9], [30, 19])
    dataset = read(
        *(shape("polygon", *points, group_id=0) for points in (left, right)),
        shape("polygon", *right, group_id=0, label="cat"),
        *(shape("rectangle", *points[::2], group_id=0) for points in (left, right)),
    )
    boxes = [("dog", (1, 1, 30, 19)), ("cat", (20, 9, 30, 19)), ("dog", (1, 1, 5, 5)), ("dog", (20, 9, 30, 19))]
    assert scenes_of(dataset)["all"]["a"] == boxes
    assert dataset.totals.boxes.left_out == {"is joined to another polygon of its group": 1}


def test_shapes_that_are_no_objects_are_counted_and_make_no_class(read):
    dataset = read(
        shape("rectangle", [8, 4], [24, 20]),
        shape("point", [9, 9], label="nose"),
        shape("linestrip", [1, 1], [9, 9], label="lead"),
        shape("polygon", [1, 1], [5, 1], [5, 5], label="__ignore__"),
    )
    assert (dataset.classes, dataset.totals.boxes.found, dataset.totals.boxes.used) == (("dog",), 4, 1)
    assert "a.json: a shape of 'nose' is a kind of shape without an area" in causes(dataset)


@pytest.mark.parametrize(
    ("file", "image_path"),
    [("notes/7.json", "..\\photos\\a.jpg"), ("photos/a.json", "C:\\old\\IMG_1.jpg"), ("notes/a.json", "a.jpg")],
)
def test_the_image_is_the_declared_one_or_else_the_one_of_the_same_stem(tmp_path, file, image_path):
    write_image(tmp_path / "photos/a.jpg")
    write_json(tmp_path / file, labelme_document([DOG], image_path))
    assert scenes_of(read_dataset(tmp_path)) == {"all": {"a": [DOG]}}


def test_the_declared_image_tells_equal_stems_apart(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_json(tmp_path / "a.json", labelme_document([DOG], write_image(tmp_path / "a.png").name))
    assert [record.path.name for record in read_dataset(tmp_path).splits["all"]] == ["a.png"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (labelme_document([CAT], "a.jpg"), "its `imagePath` names another, 'a.jpg'"),
        (labelme_document([CAT], "b.jpg", points=[]), "a coordinate that is missing"),
        (labelme_document([(" ", CAT[1])], "b.jpg"), "a shape has no label"),
        (labelme_document([CAT], "b.jpg", shape_type="star"), "the `shape_type` 'star' is unknown"),
        (b"", "is broken LabelMe JSON"),
        ('{"shapes": [{"label": "狗", "points": []}]}'.encode("gbk"), "is not UTF-8"),
        ('{"shapes": []}'.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_broken_files_name_their_cause(read, tmp_path, content, cause):
    write_image(tmp_path / "b.jpg")
    (write_json if isinstance(content, dict) else write)(tmp_path / "b.json", content)
    with pytest.raises(DatasetError, match=rf"b\.json.*{cause}"):
        read()
