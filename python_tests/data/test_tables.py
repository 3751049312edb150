import pytest

from fastdet.data import DatasetError, read_dataset

from .writers import CAT, DOG, SCENES, causes, csv_table, scenes_of, write, write_image, write_scenes

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


@pytest.fixture
def read(tmp_path):
    write_image(tmp_path / "images/a.jpg")
    return lambda content: read_dataset(write(tmp_path / "boxes.csv", content).parent)


@pytest.mark.parametrize(
    "content",
    [
        "a.jpg,8,4,24,20,dog\na.jpg,32,8,64,32,cat",
        '"image","xmin","ymin","xmax","ymax","label"\r"a.jpg",8.0,4,24,20,"dog"\r"a.jpg",32,8,64,32,"cat"',
        "sep=;\nClass;File Name;X_min;X_max;Y_min;Y_max\ndog;a.jpg;8,0;24;4;20,00\n;;;;;\ncat;a.jpg;32;64;8;32;",
        "Pets\n\n\tpath\tlabel\txmin\tymin\txmax\tymax\n0\tD:\\x\\a.jpg\tdog\t8\t4\t24\t20\n"
        "1\tD:\\x\\a.jpg\tcat\t32\t8\t64\t32",
        f"{HEADER}a, 64, 32, dog, 8, 4, 24, 20\n{HEADER}a, 64, 32, cat, 32, 8, 64, 32\n",
    ],
    ids=["keras-retinanet", "vott", "spreadsheet", "title and index", "joined"],
)
def test_tables_as_people_save_them(read, content):
    dataset = read(content)
    assert (scenes_of(dataset), dataset.problems) == ({"all": {"a": [DOG, CAT]}}, ())


def test_boxes_follow_an_image_that_was_resized(read):
    assert scenes_of(read(HEADER + "a.jpg,128,64,dog,16,8,48,40")) == {"all": {"a": [DOG]}}


def test_an_image_without_rows_is_background_only_in_roboflows_export(tmp_path):
    for split, images in SCENES.items():
        write(tmp_path / split / "_annotations.csv", csv_table({stem: own for stem, own in images.items() if own}))
    dataset = read_dataset(write_scenes(tmp_path, "{split}/{stem}.jpg"))
    assert scenes_of(dataset) == SCENES
    assert "such as 'empty.jpg'" in causes(dataset)
    (tmp_path / "train/_annotations.csv").rename(tmp_path / "train/labels.csv")
    assert "empty.jpg: has no labels; skipped" in causes(read_dataset(tmp_path))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEADER + "a.jpg,64,32,dog,8,4,24,x", ":2: `ymax` must be a number, but is 'x'"),
        (HEADER + 'a.jpg,64,32,dog,8,4,"1,024",20', ":2: `xmax` is '1,024', where the comma could mark thousands"),
        (HEADER + "a.jpg,64,32,dog,8,5,4,24,20", ":2: a row has 9 cells, but the table has 8 columns"),
        (HEADER + "a.jpg,64,32,,8,4,24,20", ":2: a row has a box, but no class"),
        (HEADER + "a.jpg,64,32,dog,.1,.1,.5,.5", ":2: .* pixels are needed"),
        (HEADER + "a.jpg,64,32,dog,8,4,24,20\nb.jpg,64,32,dog,8,4,24,20", ": its image 'b.jpg' is not under"),
        ("filename,class,xmin,ymin,w,h\na.jpg,dog,8,4,16,16", ":1: has no column named `xmax`"),
        ((HEADER + "a.jpg,64,32,狗,8,4,24,20").encode("gbk"), ":2: is not UTF-8"),
        (HEADER.encode("utf-16"), ":1: is not UTF-8"),
    ],
)
def test_broken_tables_name_their_cause(read, content, cause):
    with pytest.raises(DatasetError, match=rf"boxes\.csv{cause}"):
        read(content)


def test_numbers_under_other_titles_are_not_taken_for_corners(read):
    with pytest.raises(DatasetError, match="has no header with the columns filename, class, xmin"):
        read("image,x,y,w,h,label\na.jpg,8,4,16,16,dog\n")
    assert scenes_of(read("image,y1,x1,y2,x2,label\na.jpg,4,8,20,24,dog\n")) == {"all": {"a": [DOG]}}


def test_a_quadrilateral_gives_the_box_around_it(read):
    dataset = read("image,x1,y1,x2,y2,x3,y3,x4,y4,label\na.jpg,12,4,24,10,20,20,8,14,dog\n")
    assert scenes_of(dataset) == {"all": {"a": [DOG]}}


def test_without_a_header_a_class_number_is_not_taken_for_a_corner(read):
    assert scenes_of(read("a.jpg;8;4;24;20;30\na.jpg;32;8;64;32;1")) == {"all": {"a": [("30", DOG[1]), ("1", CAT[1])]}}
    with pytest.raises(DatasetError, match=r"boxes\.csv: has no header, and the class could be the first number"):
        read("a.jpg,0,8,14,24,20\na.jpg,1,4,8,64,32\na.jpg,,,,,")


def test_difficult_rows_are_ignored_and_a_detectors_table_is_no_labels(read, tmp_path):
    header = "filename,class,xmin,ymin,xmax,ymax"
    write(tmp_path / "a_run.csv", f"{header},score\na.jpg,dog,1,1,9,9,0.3\n")
    dataset = read(f"{header},difficult\na.jpg,dog,8,4,24,20,0\na.jpg,cat,32,8,64,32,True\n")
    assert (scenes_of(dataset), dataset.split("all").ignore.tolist()) == ({"all": {"a": [DOG, CAT]}}, [False, True])
    assert dataset.totals.label_files.left_out == {"has scores, so it holds a detector's results": 1}
