import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from fastdet.data import DatasetError, read_dataset, read_image, resize_image
from fastdet.data.images import decoding
from fastdet.data.readers import assembly

from .writers import (
    DOG,
    HEIGHT,
    WIDTH,
    exif_orientation,
    scenes_of,
    voc_xml,
    write,
    write_image,
    write_one,
)


def marked_image():
    """Black, with the dog's box red."""
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    x1, y1, x2, y2 = DOG[1]
    pixels[y1:y2, x1:x2, 0] = 255
    return pixels


def noise(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("mode", "value", "file_format", "expected"),
    [
        ("RGB", (200, 100, 50), "JPEG", (200, 100, 50)),
        ("RGB", (200, 100, 50), "PNG", (200, 100, 50)),
        ("RGB", (200, 100, 50), "BMP", (200, 100, 50)),
        ("RGB", (200, 100, 50), "WEBP", (200, 100, 50)),
        ("RGBA", (200, 100, 50, 255), "PNG", (200, 100, 50)),
        ("RGBA", (200, 100, 50, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 128), "PNG", (127, 127, 127)),
        ("P", (200, 100, 50), "PNG", (200, 100, 50)),
        ("P", (200, 100, 50), "GIF", (200, 100, 50)),
        ("L", 77, "JPEG", (77, 77, 77)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("I;16", 77 * 257, "PNG", (77, 77, 77)),
        ("I;16", 77 * 257, "TIFF", (77, 77, 77)),
        ("I;16", 77 * 257, "PPM", (77, 77, 77)),
        ("CMYK", (55, 155, 205, 0), "JPEG", (200, 100, 50)),
    ],
)
def test_every_mode_becomes_rgb_whatever_the_suffix(tmp_path, mode, value, file_format, expected):
    path = write_one(tmp_path, [DOG], size=(0, 0)) / "a.jpg"
    Image.new(mode, (40, 30), value).save(path, file_format, lossless=True)
    image, record = read_image(path), read_dataset(tmp_path).splits["all"][0]
    assert (image.dtype, image.shape, record.height, record.width) == (np.uint8, (30, 40, 3), 30, 40)
    assert image.flags.writeable
    assert np.abs(image - np.array(expected)).max() <= 2


@pytest.mark.parametrize("orientation", range(9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_images_are_upright_as_pillow_turns_them(tmp_path, name, orientation):
    path = write_image(tmp_path / name, marked_image(), exif=exif_orientation(orientation))
    write(tmp_path / "a.xml", voc_xml([], size=None))
    with Image.open(path) as stored:
        expected = np.asarray(ImageOps.exif_transpose(stored))
    np.testing.assert_allclose(read_image(path), expected, atol=1)
    record = read_dataset(tmp_path).splits["all"][0]
    assert (record.height, record.width) == expected.shape[:2]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("labelled", ["upright", "as stored"])
def test_boxes_agree_with_the_declared_size(tmp_path, orientation, labelled):
    path = write_image(tmp_path / "a.png", marked_image(), exif=exif_orientation(orientation))
    red_box = Image.fromarray(read_image(path)).getbbox()
    annotation = voc_xml([("dog", red_box)], size=(HEIGHT, WIDTH)) if labelled == "upright" else voc_xml([DOG])
    write(tmp_path / "a.xml", annotation)
    assert scenes_of(read_dataset(tmp_path)) == {"all": {"a": [("dog", red_box)]}}


def test_a_damaged_exif_block_is_passed_over(tmp_path):
    assert read_image(write_image(tmp_path / "a.jpg", exif=b"Exif\0\0nonsense")).shape == (HEIGHT, WIDTH, 3)


@pytest.mark.parametrize("decoded_images", [0, 1])
@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_a_truncated_image_is_found_before_training(tmp_path, monkeypatch, file_format, decoded_images):
    monkeypatch.setattr(assembly, "DECODED_IMAGES", decoded_images)
    path = write_image(write_one(tmp_path, [DOG]) / "a.jpg", noise(HEIGHT, WIDTH), format=file_format)
    whole = path.read_bytes()
    write(path, whole + b"a phone's trailer")
    assert len(read_dataset(tmp_path).splits["all"]) == 1
    write(path, whole[: len(whole) // 2])
    for read in (lambda: read_dataset(tmp_path), lambda: read_image(path)):
        with pytest.raises(DatasetError, match=r"a\.jpg: is not a readable image.*truncated"):
            read()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    content = write_image(tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    write(tmp_path / "a.png", content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(DatasetError, match="more than the limit of 134,217,728 pixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("name", "cause"), [("gone.jpg", "No such file"), ("", "not a file"), ("empty.jpg", "not a readable")]
)
def test_files_that_are_no_image(tmp_path, name, cause):
    write(tmp_path / "empty.jpg", "")
    with pytest.raises(DatasetError, match=cause):
        read_image(tmp_path / name)


@pytest.mark.parametrize("shape", [(480, 640), (100, 900), (37, 51), (1, 1), (1, 700), (700, 1), (120, 160)])
def test_resizing_agrees_with_pillow(shape):
    image = noise(*shape)
    image.flags.writeable = False
    expected = np.asarray(Image.fromarray(image[::-1]).resize((160, 120), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(resize_image(image[::-1], (160, 120)), expected, atol=2)


@pytest.mark.parametrize("side", [230, 457, 1201])
def test_fine_stripes_turn_grey_instead_of_aliasing(side):
    stripes = np.zeros((side, side, 3), np.uint8)
    stripes[:, ::2] = 255
    assert np.abs(resize_image(stripes, 100)[:, 1:-1] - 127.5).max() < 12


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.png", {}), ("a.bmp", {}), ("a.tif", {}), ("a.tif", {"compression": "tiff_lzw", "tiffinfo": {278: 8}})],
)
def test_a_large_image_is_converted_within_the_memory_that_it_was_decoded_to(
    tmp_path, monkeypatch, mode, name, options
):
    values = np.random.default_rng(0).integers(0, 256, (50, 31, len(mode)), dtype=np.uint8)
    values[:40, :, 3:] = 255
    Image.fromarray(values).save(tmp_path / name, **options)
    expected = read_image(tmp_path / name)
    monkeypatch.setattr(decoding, "_LARGE_COPY_BYTES", 0)
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 100)
    pixels = read_image(tmp_path / name)
    assert np.array_equal(pixels, expected)
    assert np.array_equal(pixels[:40], values[:40, :, :3])
    assert pixels.base.nbytes == 4 * 50 * 31
