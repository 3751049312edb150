import pytest

from fastdet.data import DatasetError, read_dataset
from fastdet.data.files import MAX_ANNOTATION_BYTES

from .writers import (
    CAT,
    DOG,
    causes,
    objects_of,
    voc_object,
    voc_xml,
    write,
    write_image,
    write_one,
    write_scenes,
)


def only_objects(root):
    dataset = read_dataset(root)
    return objects_of(dataset.splits["all"][0], dataset.classes)


def raw_object(xmin, ymin, xmax, ymax):
    corners = f"<ymax>{ymax}</ymax><xmin>{xmin}</xmin><xmax>{xmax}</xmax><ymin>{ymin}</ymin>"
    return f"<object><name>dog</name><bndbox>{corners}</bndbox></object>"


@pytest.mark.parametrize(
    ("written", "box"),
    [
        ((1, 1, 64, 32), (0, 0, 64, 32)),
        ((0, 0, 65, 33), (0, 0, 64, 32)),
        ((" 10.5 ", "\n3.25\n", "2e1", 9), (9.5, 2.25, 20, 9)),
    ],
)
def test_pixels_are_one_based_inclusive_and_clipped(tmp_path, written, box):
    assert only_objects(write_one(tmp_path, [raw_object(*written)])) == [("dog", box)]


@pytest.mark.parametrize("size", [None, (0, 0), ("", ""), ("nan", "x"), (64, 0)])
def test_a_missing_size_is_the_images_own(tmp_path, size):
    dataset = read_dataset(write_one(tmp_path, [DOG], size=size))
    record = dataset.splits["all"][0]
    assert (record.width, record.height, objects_of(record, dataset.classes), dataset.problems) == (64, 32, [DOG], ())


@pytest.mark.parametrize(
    ("size", "written", "box", "outcome"),
    [
        ((128, 64), (16, 8, 48, 40), (8, 4, 24, 20), "scaled"),
        ((128, 128), (16, 16, 48, 80), (8, 4, 24, 20), "scaled"),
        ((500, 375), (8, 4, 24, 20), (8, 4, 24, 20), "kept as written"),
        ((32, 64), (8, 4, 24, 20), (8, 4, 24, 20), "kept as written"),
        ((16, 8), (8, 4, 24, 20), (8, 4, 24, 20), "kept as written"),
    ],
)
def test_another_declared_size_is_reported(tmp_path, size, written, box, outcome):
    assert only_objects(write_one(tmp_path, [("dog", written)], size=size)) == [("dog", box)]
    assert outcome in causes(read_dataset(tmp_path))


def test_parts_are_not_objects(tmp_path):
    part = voc_object("head", (1, 1, 5, 5)).replace("object>", "part>")
    assert only_objects(write_one(tmp_path, [voc_object(*DOG, extra=part)])) == [DOG]


def test_spellings_of_a_class_merge_into_the_first_in_training(tmp_path):
    write_one(tmp_path / "test", [("DOG", DOG[1]), ("cafe\u0301", DOG[1])])
    write_one(tmp_path / "train", [(" Dog\n", DOG[1]), ("dog", CAT[1]), ("Café", DOG[1])])
    dataset = read_dataset(tmp_path)
    assert dataset.classes == ("Café", "Dog")
    assert "'dog' is read as the class 'Dog'" in causes(dataset)
    assert [split.labels.tolist() for split in dataset.splits.values()] == [[1, 1, 0], [1, 0]]


def test_difficult_objects_are_marked(tmp_path):
    flags = ["", *(f"<difficult>{value}</difficult>" for value in ("0", " 1 ", "true", "Unspecified", ""))]
    objects = [voc_object("dog", (number, 0, 20, 20), extra=flag) for number, flag in enumerate(flags)]
    split = read_dataset(write_one(tmp_path, objects)).splits["all"]
    assert split.ignore.tolist() == [False, False, True, True, False, False]
    assert not split.crowd.any()


def test_boxes_without_area_are_dropped_and_reported(tmp_path):
    write_one(tmp_path, [raw_object(5, 5, 5, 9), DOG, raw_object(9, 9, 5, 12), raw_object(70, 1, 80, 9)])
    assert only_objects(tmp_path) == [DOG]
    assert [(problem.file, problem.line) for problem in read_dataset(tmp_path).problems] == [
        (str(tmp_path / "a.xml"), line) for line in (3, 5, 6)
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "gb2312"])
def test_declared_encodings(tmp_path, encoding):
    write_one(tmp_path, [])
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc_xml([("狗", DOG[1])])
    write(tmp_path / "a.xml", text.encode(encoding))
    assert only_objects(tmp_path) == [("狗", DOG[1])]


def test_unpaired_files_are_skipped_and_reported(tmp_path):
    write_one(tmp_path, [DOG])
    write_image(tmp_path / "0-unlabelled.jpg")
    write_image(tmp_path / "a.png")
    write(tmp_path / "0-orphan.xml", voc_xml([CAT]))
    dataset = read_dataset(tmp_path)
    assert [(record.path.name, len(record.boxes)) for record in dataset.splits["all"]] == [("a.jpg", 1)]
    assert sorted(problem.file.rpartition("/")[2] for problem in dataset.problems) == [
        "0-orphan.xml",
        "0-unlabelled.jpg",
        "a.png",
    ]


def test_one_error_lists_every_broken_file(tmp_path):
    broken = {
        "cut": (voc_xml([DOG])[:-5], "cut.xml:4: is broken XML"),
        "blank": ("", "blank.xml:1: is broken XML"),
        "word": (
            voc_xml([DOG, raw_object("ten", 1, 20, 9)]),
            "word.xml:4: <xmin> of the object 'dog' must be a number",
        ),
        "nan": (voc_xml([raw_object("nan", 1, 20, 9)]), "nan.xml:3: the 'dog' box with corners (nan, 1, 20, 9) has"),
        "nameless": (voc_xml([("", DOG[1])]), "nameless.xml:3: an object has no <name>"),
        "boxless": (voc_xml(["<object><name>dog</name></object>"]), "boxless.xml:3: the object 'dog' has no <bndbox>"),
        "foreign": ("<doc/>", "foreign.xml: is not Pascal VOC XML"),
        "deep": ("<annotation>" * 9999 + "</annotation>" * 9999, "deep.xml:1: is broken XML"),
        "huge": (b" " * (MAX_ANNOTATION_BYTES + 1), "huge.xml: is larger than the limit of 16 MiB"),
        "picture": (voc_xml([DOG]), "picture.jpg: is not a readable image"),
    }
    for name, (content, _) in broken.items():
        write_image(tmp_path / f"{name}.jpg")
        write(tmp_path / f"{name}.xml", content)
    write(tmp_path / "picture.jpg", "<html>404</html>")
    with pytest.raises(DatasetError) as caught:
        read_dataset(tmp_path)
    assert len(caught.value.problems) == len(broken)
    for _, message in broken.values():
        assert message in str(caught.value)


@pytest.mark.parametrize("kind", ["internal", "file", "nested"])
def test_entities_are_never_expanded(tmp_path, kind):
    own_file = write(tmp_path / "private.note", "contents")
    entities = {
        "internal": '<!ENTITY e9 "contents">',
        "file": f'<!ENTITY e9 SYSTEM "{own_file.as_uri()}">',
        "nested": '<!ENTITY e0 "contents">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9)),
    }
    write_one(tmp_path, [])
    write(tmp_path / "a.xml", f"<!DOCTYPE annotation [{entities[kind]}]>" + voc_xml([("&e9;", DOG[1])]))
    with pytest.raises(DatasetError, match=r"a\.xml.*entit") as caught:
        read_dataset(tmp_path)
    assert "contents" not in str(caught.value)


def test_a_devkit_merges_years_and_ignores_per_class_lists(tmp_path):
    years = {"VOC2007": {"trainval": "1 2", "val": "2", "test": "3"}, "VOC2012": {"trainval": "2 3", "val": "3"}}
    for year, lists in years.items():
        root = tmp_path / "VOCdevkit" / year
        write_scenes(root, "JPEGImages/{stem}.jpg", "Annotations/{stem}.xml", scenes={"": dict.fromkeys("123", (DOG,))})
        for name, stems in lists.items():
            write(root / f"ImageSets/Main/{name}.txt", "\n".join(stems.split()))
        # "train" is one of VOC's classes.
        for name in ("dog_train", "train_val", "train_test"):
            write(root / f"ImageSets/Main/{name}.txt", "1 -1\n2  1\n3  0\n")
    dataset = read_dataset(tmp_path)
    found = {name: [f"{r.path.parts[-3]}/{r.path.stem}" for r in split] for name, split in dataset.splits.items()}
    assert found == {"train": ["VOC2007/1", "VOC2012/2"], "val": ["VOC2007/2", "VOC2012/3"], "test": ["VOC2007/3"]}
    assert "VOC2012/JPEGImages/1.jpg: is in no split; skipped" in causes(dataset)


@pytest.mark.parametrize("empty", ["<object/>", "<object>\n</object>"])
def test_an_empty_object_tag_is_no_object(tmp_path, empty):
    assert read_dataset(write_one(tmp_path, [empty, DOG])).splits["all"].boxes.tolist() == [list(DOG[1])]


def test_files_named_with_their_images_suffix_tell_namesakes_apart(tmp_path):
    for name, objects in {"a.jpg": [DOG], "a.png": [DOG, CAT]}.items():
        write_image(tmp_path / name)
        write(tmp_path / f"{name}.xml", voc_xml(objects))
    assert {own.path.name: len(own.boxes) for own in read_dataset(tmp_path).splits["all"]} == {"a.jpg": 1, "a.png": 2}


def test_an_undeclared_encoding_is_named_as_the_cause(tmp_path):
    write(write_one(tmp_path, []) / "a.xml", voc_xml([("狗", DOG[1])]).encode("gbk"))
    with pytest.raises(DatasetError, match=r"a\.xml:3: is not UTF-8"):
        read_dataset(tmp_path)


def test_boxes_outside_any_object_do_not_pass_for_background(tmp_path):
    write_one(tmp_path, [voc_object(*DOG).replace("object>", "item>")])
    with pytest.raises(DatasetError, match=r"a\.xml: has boxes, but not inside <object>"):
        read_dataset(tmp_path)


def test_a_set_of_only_unreadable_pictures_says_so(tmp_path):
    (write_one(tmp_path, [DOG]) / "a.jpg").rename(tmp_path / "a.heic")
    with pytest.raises(DatasetError, match=r"only pictures that cannot be read, such as .*a\.heic"):
        read_dataset(tmp_path)
