import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastdet.data import DatasetError, read_dataset, read_image
from fastdet.data.images.decoding import inspect_image

from .writers import DOG, write_one


def jpeg(mode="RGB", **options):
    coarse = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    content = io.BytesIO()
    Image.fromarray(coarse).resize((320, 240)).convert(mode).save(content, "JPEG", **options)
    return content.getvalue()


KINDS = {
    "baseline": jpeg(),
    "progressive": jpeg(progressive=True),
    "grey": jpeg("L"),
    "cmyk": jpeg("CMYK"),
    "restart markers": jpeg(restart_marker_rows=1),
}
HARMLESS = {
    "whole": lambda content: content,
    "no end marker": lambda content: content[:-2],
    "last bytes lost": lambda content: content[:-200],
    "padding before the end": lambda content: content[:-2] + bytes(3000) + content[-2:],
    "a trailer": lambda content: content + b"a phone's trailer",
    "bytes between headers": lambda content: content.replace(b"\xff\xdb", b"junk\xff\xdb", 1),
}
DAMAGED = {
    "middle lost": lambda content: content[: len(content) // 3] + content[-len(content) // 3 :],
    "a tenth with its end marker": lambda content: content[: len(content) // 10] + content[-2:],
    "zeroed sectors": lambda content: content[:4096] + bytes(4096) + content[8192:],
}


@pytest.fixture(params=KINDS)
def content(request):
    return KINDS[request.param]


@pytest.mark.parametrize("change", HARMLESS)
def test_what_a_viewer_shows_nearly_whole_is_used(tmp_path, capfd, content, change):
    (path := tmp_path / "a.jpg").write_bytes(HARMLESS[change](content))
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    np.testing.assert_allclose(read_image(path)[:208], expected[:208], atol=1)
    assert bool(inspect_image(str(path), decode=True).defect) == (change in ("no end marker", "last bytes lost"))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("change", DAMAGED)
def test_a_damaged_picture_is_named_and_not_used(tmp_path, content, change):
    (path := tmp_path / "a.jpg").write_bytes(DAMAGED[change](content))
    for read in (read_image, lambda path: inspect_image(str(path), decode=True)):
        with pytest.raises(DatasetError, match=r"a\.jpg: is damaged"):
            read(path)


def test_a_set_with_slight_defects_is_read_and_names_them(tmp_path):
    for cut in (KINDS["baseline"][:-2], KINDS["baseline"][:-60] + b"\xff\xd9"):
        (write_one(tmp_path, [DOG], size=(0, 0)) / "a.jpg").write_bytes(cut)
        dataset = read_dataset(tmp_path)
        assert len(dataset.splits["all"]) == 1
        assert [Path(problem.file).name for problem in dataset.problems] == ["a.jpg"]


@pytest.mark.parametrize("filler", [b"", b"\0"])
def test_a_file_that_stops_early_is_refused(tmp_path, content, filler):
    (path := tmp_path / "a.jpg").write_bytes(content[: len(content) // 5] + filler * 9000)
    for read in (read_image, lambda path: inspect_image(str(path), decode=False)):
        with pytest.raises(DatasetError, match=r"a\.jpg.*truncated"):
            read(path)
