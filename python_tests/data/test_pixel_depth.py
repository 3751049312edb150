import warnings

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from fastdet.data import DatasetError, read_image
from fastdet.data.images.contrast import own_range, shared_range, to_8_bits
from fastdet.data.images.decoding import inspect_image, measure_pixel_range, read_pages
from fastdet.pixel_format import PixelFormat

RAMP = np.linspace(0, 1, 64 * 32).reshape(32, 64)
COLOURS = np.dstack([RAMP, RAMP[::-1] / 2, RAMP[:, ::-1] / 4])
OLD_RULES = PixelFormat((0, 65535), fourth_band_is_alpha=True)


def save(path, values):
    path.write_bytes(
        cv2.imencode(path.suffix, values[..., [2, 1, 0, 3][: values.shape[2]]] if values.ndim == 3 else values)[1]
    )
    return path


@pytest.mark.parametrize(("low", "high"), [(0, 255), (0, 4095), (7800, 8200), (0, 65535)])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("picture", [RAMP, COLOURS], ids=["grey", "colour"])
def test_an_image_spans_its_own_range_or_the_one_given(tmp_path, picture, suffix, low, high):
    values = np.rint(low + picture * (high - low)).astype(np.uint16)
    path, expected = save(tmp_path / f"a{suffix}", values), np.broadcast_to(np.atleast_3d(picture), (32, 64, 3))
    np.testing.assert_allclose(read_image(path), 255 * expected, atol=1.5)
    np.testing.assert_allclose(read_image(path, PixelFormat((low, 2 * high - low))), 127.5 * expected, atol=1.5)
    np.testing.assert_allclose(
        read_image(path, OLD_RULES)[..., 0], np.atleast_3d(values)[..., 0] >> 8, atol=suffix == ".pnm"
    )


def test_signed_values_keep_their_negative_half(tmp_path):
    Image.fromarray(np.rint(RAMP * 2000 - 1000).astype(np.int32)).save(tmp_path / "a.tif")
    np.testing.assert_allclose(read_image(tmp_path / "a.tif")[..., 0], 255 * RAMP, atol=1.5)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_a_16_bit_colour_tiff_is_turned_upright(tmp_path, axes):
    tags = [(ExifTags.Base.Orientation, "H", 1, 6)]
    tifffile.imwrite(
        tmp_path / "a.tif", (COLOURS * 4095).astype(np.uint16).transpose(axes), photometric="rgb", extratags=tags
    )
    np.testing.assert_allclose(read_image(tmp_path / "a.tif"), np.rot90(255 * COLOURS, -1), atol=1.5)


def test_stuck_pixels_and_no_data_borders_do_not_cost_the_contrast():
    values = np.rint(7800 + RAMP * 400).astype(np.uint16)[..., None]
    values[10:20], values[5, 5], values[6, 6] = 0, 65535, 30000
    assert own_range(values) == (7800, 8200)


def test_images_share_a_range_unless_that_would_flatten_them():
    assert shared_range([(100, 900), (300, 1200)]) == (100, 1200)
    assert shared_range([(100, 500), (30000, 30400)]) is None
    assert shared_range([]) is None


@given(low=st.integers(0, 65534), span=st.integers(1, 65535))
def test_levels_rise_from_0_to_255_over_any_range(low, span):
    high = min(low + span, 65535)
    levels = to_8_bits(np.arange(65536, dtype=np.uint16), (low, high)).astype(int)
    assert (levels[low], levels[high], np.diff(levels).min()) == (0, 255, 0)
    assert len(np.unique(levels)) == min(high - low + 1, 256)


@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
def test_a_fourth_tiff_band_is_no_alpha(tmp_path, depth):
    bands = np.rint(np.dstack([COLOURS, RAMP[::-1, ::-1]]) * 255).astype(depth)
    if depth == np.uint8:
        Image.fromarray(bands).save(tmp_path / "a.tif")  # which labels the band alpha
        assert read_image(tmp_path / "a.tif", OLD_RULES)[-1, -1].tolist() == [255] * 3
    else:
        save(tmp_path / "a.tif", bands)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), bands[..., :3])


def test_a_cut_out_tiff_and_a_16_bit_png_are_on_white(tmp_path):
    cut_out = np.dstack([COLOURS, RAMP > 0.5])
    Image.fromarray(np.rint(cut_out * 255).astype(np.uint8)).save(tmp_path / "a.tif")
    for path in (tmp_path / "a.tif", save(tmp_path / "a.png", np.rint(cut_out * 65535).astype(np.uint16))):
        np.testing.assert_allclose(read_image(path), 255 * np.where(cut_out[..., 3:], COLOURS, 1), atol=1.5)


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zlib"}, {"tile": (16, 16)}, {"byteorder": ">"}, {"bigtiff": True}]
)
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("bands", [3, 4])
def test_16_bit_tiff_stacks_as_scientific_tools_write_them(tmp_path, options, planes, bands):
    page = np.rint(np.dstack([COLOURS, RAMP])[..., :bands] * 4095).astype(np.uint16)
    stack = np.stack([page, page[::-1]])
    stored = stack if planes == "contig" else stack.transpose(0, 3, 1, 2)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", planarconfig=planes, **options)
    np.testing.assert_array_equal(
        list(read_pages(str(tmp_path / "a.tif"), PixelFormat((0, 4095)))), stack[..., :3] >> 4
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_a_small_spot_stands_out_from_a_noisy_background(tmp_path, sign):
    values = np.random.default_rng(0).integers(5000, 5040, (256, 256)).astype(np.uint16)
    values[10:14, 10:14] = 5000 + sign * 3000
    levels = read_image(save(tmp_path / "a.png", values))[..., 0].astype(int)
    assert np.abs(levels[20:] - levels[11, 11]).min() > 150
    assert np.ptp(levels[20:]) > 64


def test_unsigned_32_bit_values_do_not_wrap(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", (RAMP * 4e9).astype(np.uint32))
    np.testing.assert_allclose(read_image(tmp_path / "a.tif")[..., 0], 255 * RAMP, atol=1.5)


@pytest.mark.parametrize("depth", [np.uint8, np.uint16, np.int16])
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("bands", [3, 4, 8])
def test_a_tiff_of_grey_bands_as_gdal_writes_it_gives_the_first_three(tmp_path, depth, planes, bands):
    top = 255 if depth == np.uint8 else 4095
    page = np.rint(np.dstack([COLOURS, *[RAMP] * 5])[..., :bands] * top).astype(depth)
    stack, path = np.stack([page, page[::-1]]), str(tmp_path / "a.tif")
    stored = stack if planes == "contig" else stack.transpose(0, 3, 1, 2)
    tifffile.imwrite(path, stored, photometric="minisblack", planarconfig=planes, compression="zlib")
    np.testing.assert_allclose(list(read_pages(path)), stack[..., :3] * (255 / top), atol=1.5)
    assert inspect_image(path, decode=True)[:2] == (64, 32)
    assert measure_pixel_range([path]) == (None if depth == np.uint8 else (0, 4095))


def test_a_multiband_tiff_that_cannot_be_used_is_named_with_the_cause(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, COLOURS.astype(np.float32), photometric="rgb")
    with pytest.raises(DatasetError, match=r"a\.tif.*floating-point"):
        read_image(path)
    tifffile.imwrite(path, (COLOURS * 99).astype(np.uint16), photometric="minisblack", planarconfig="contig")
    whole = path.read_bytes()
    for length in (4, 8, 30, 100, len(whole) // 2):
        path.write_bytes(whole[:length])
        with warnings.catch_warnings(action="ignore"), pytest.raises(DatasetError, match=r"a\.tif: is not a readable"):
            inspect_image(str(path), decode=True)


def test_a_cut_multiband_stack_does_not_pass_for_a_shorter_one(tmp_path):
    path, stack = tmp_path / "a.tif", np.stack([COLOURS * 4095] * 3).astype(np.uint16)
    tifffile.imwrite(path, stack, photometric="minisblack", planarconfig="contig")
    path.write_bytes(path.read_bytes()[: stack.nbytes // 2])
    with pytest.raises(DatasetError, match="cut short"):
        list(read_pages(str(path)))


def test_an_imagej_stack_in_one_page_does_not_pass_for_one_image(tmp_path):
    path, stack = str(tmp_path / "a.tif"), np.arange(3, dtype=np.uint8).repeat(64 * 64).reshape(3, 64, 64)
    tifffile.imwrite(path, stack, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    with pytest.raises(DatasetError, match=r"a\.tif.*ImageJ stack"):
        list(read_pages(path))
    assert "only the first is used" in inspect_image(path, decode=True).defect
    tifffile.imwrite(path, stack[2], description="ImageJ=1.54f\nimages=3\nslices=3\n", metadata=None)
    assert [page.max() for page in read_pages(path)] == [2]
