"""Bit depths, value ranges and transparency, in arrays and in files."""

import contextlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from synthetic import write_12_bit_tiff

import proposal_jax as pj


@pytest.fixture
def gray(photo):
    """Spans less than half of the 8-bit range."""
    return np.ascontiguousarray(photo[:120, :160, 1] // 2 + 60)


def scale_pixels(pixels, white):
    return np.round(pixels * (white / 255)).astype(np.uint16)


@pytest.mark.parametrize(
    "encode",
    [
        lambda pixels: scale_pixels(pixels, 1023),
        lambda pixels: scale_pixels(pixels, 4095),
        lambda pixels: (pixels * (4095 / 255)).astype(np.uint16),
        lambda pixels: scale_pixels(pixels, 16383),
        lambda pixels: pixels.astype(np.uint16) << 2,
        lambda pixels: pixels.astype(np.uint16) << 4,
        lambda pixels: pixels.astype(np.uint16) << 8,
        lambda pixels: pixels.astype(np.uint16),
        lambda pixels: pixels.astype(">u2") * np.uint16(257),
        lambda pixels: pixels.astype(np.int64),
        lambda pixels: pixels.astype(np.float32),
    ],
)
def test_read_image_rescaled_8_bit_array_equals_original(gray, encode):
    np.testing.assert_array_equal(pj.read_image(encode(gray))[..., 0], gray)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.tif", lambda path, pixels: write_12_bit_tiff(path, scale_pixels(pixels, 4095))),
        ("a.tif", lambda path, pixels: tifffile.imwrite(path, pixels.astype(np.int32))),
        (
            "a.tif",
            lambda path, pixels: tifffile.imwrite(path, pixels.astype(np.int16), byteorder=">"),
        ),
        (
            "a.tif",
            lambda path, pixels: tifffile.imwrite(path, pixels.astype(float), compression="lzw"),
        ),
        (
            "a.tif",
            lambda path, pixels: tifffile.imwrite(
                path, ~scale_pixels(pixels, 65535), photometric="miniswhite"
            ),
        ),
        ("a.tif", lambda path, pixels: tifffile.imwrite(path, ~pixels, photometric="miniswhite")),
        ("a.png", lambda path, pixels: cv2.imwrite(path, pixels.astype(np.uint16) << 4)),
        ("a.pgm", lambda path, pixels: cv2.imwrite(path, scale_pixels(pixels, 1023))),
    ],
)
def test_read_image_deep_gray_file_equals_8_bit_file(gray, tmp_path, name, write):
    write(path := tmp_path / name, gray)
    np.testing.assert_array_equal(pj.read_image(path)[..., 0], gray)
    with Image.open(tmp_path / name) if name != "a.tif" else contextlib.nullcontext(path) as image:
        np.testing.assert_array_equal(pj.read_image(image)[..., 2], gray)


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm", "jp2"])
def test_read_image_10_bit_color_file_equals_8_bit_file(photo, tmp_path, suffix):
    options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] * (suffix == "jp2")
    cv2.imwrite(path := tmp_path / f"a.{suffix}", scale_pixels(photo[..., ::-1], 1023), options)
    np.testing.assert_array_equal(pj.read_image(path), photo)
    with Image.open(path) as image:
        np.testing.assert_array_equal(pj.read_image(image), photo)


@pytest.mark.parametrize(
    ("dtype", "photometric", "planar"),
    [
        (np.float32, "rgb", "contig"),
        (np.int16, "rgb", "separate"),
        (np.uint8, "minisblack", "contig"),
    ],
)
def test_read_image_three_band_tiff_is_rgb(photo, tmp_path, dtype, photometric, planar):
    samples = np.moveaxis(photo, 2, 0) if planar == "separate" else photo
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, samples.astype(dtype), photometric=photometric, planarconfig=planar)
    np.testing.assert_array_equal(pj.read_image(path), photo)


@pytest.mark.parametrize(
    ("count", "dtype"), [(5, np.uint16), (5, np.uint8), (4, np.float32), (2, np.int16)]
)
def test_read_image_other_band_count_is_named(tmp_path, count, dtype):
    samples = np.zeros((20, 30, count), dtype)
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="minisblack", planarconfig="contig")
    with pytest.raises(pj.InputError, match=rf"a\.tif: has {count} bands"):
        pj.read_image(tmp_path / "a.tif")


@given(
    st.sampled_from([(np.uint16, 29300, 400), (np.int16, -900, 700), (np.float32, 280, 30)]),
    st.sampled_from(["none", "hot_pixels", "no_data", "nan"]),
    st.integers(0, 2**31),
)
def test_read_image_narrow_range_is_stretched_despite_defects(encoding, defect, seed):
    dtype, offset, span = encoding
    rng = np.random.default_rng(seed)
    scene = cv2.resize(rng.random((6, 8)), (80, 60), interpolation=cv2.INTER_LINEAR)
    values = (offset + span * scene).astype(np.float32 if defect == "nan" else dtype)
    if defect == "hot_pixels":
        values[5, 5:80:9] = rng.integers(31000, 32000, 9)
    elif defect != "none":
        values[:10] = {"nan": np.nan, "no_data": 0 if offset > 0 else -32768}[defect]
    actual = pj.read_image(values)[10:, :, 0]
    assert np.ptp(actual) > 150
    assert np.corrcoef(actual.ravel(), scene[10:].ravel())[0, 1] > 0.99


def test_read_image_full_range_16_bit_keeps_its_contrast(photo):
    noise = np.random.default_rng(0).integers(0, 100, photo.shape, np.uint16)
    np.testing.assert_array_equal(pj.read_image(scale_pixels(photo, 65535) + noise), photo)


@pytest.mark.parametrize("levels", [(0, 0), (255, 255), (128, 128), (0, 255)])
@pytest.mark.parametrize("mode", ["array", "RGBA", "LA", "P"])
def test_read_image_shapes_on_transparency_contrast_with_background(tmp_path, levels, mode):
    pixels = np.zeros((60, 90, 4), np.uint8)
    pixels[..., :3] = levels[0]
    for left, level in zip((10, 50), levels, strict=True):
        pixels[20:40, left : left + 30] = level, level, level, 255
    if mode != "array":
        Image.fromarray(pixels).convert(mode).save(tmp_path / "a.png")
    actual = pj.read_image(pixels if mode == "array" else tmp_path / "a.png").astype(int)
    assert (np.abs(actual[30, [20, 60]] - actual[0, 0]) > 120).all()


@given(st.integers(0, 2**31), st.sampled_from([np.uint8, np.uint16, np.float32]))
def test_read_image_hidden_color_does_not_change_result(seed, dtype):
    rng = np.random.default_rng(seed)
    white = {np.uint8: 255, np.uint16: 65535, np.float32: 1}[dtype]
    pixels = (white * rng.uniform(0.4, 0.5, (30, 40, 4))).astype(dtype)
    is_hidden = cv2.resize(rng.random((3, 4)), (40, 30)) < 0.5
    pixels[is_hidden] = 0
    expected = pj.read_image(pixels)
    pixels[is_hidden, :3] = white * rng.random((is_hidden.sum(), 3))
    np.testing.assert_array_equal(pj.read_image(pixels), expected)


def test_propose_deep_images_match_8_bit_recall(voc_dir):
    dataset = pj.read_voc(voc_dir, "test")[:60]
    images = [cv2.cvtColor(pj.read_image(image.path), cv2.COLOR_RGB2GRAY) for image in dataset]

    def compute_recall(images):
        proposals = pj.propose_many(images, "cascade")
        return pj.evaluate(dataset, proposals)["best_overlap"].average_recall(100)

    expected = compute_recall(images)
    rng = np.random.default_rng(0)
    for offset, span in ((0, 1023), (29300, 400)):
        deep_images = (
            (offset + (image + rng.random(image.shape)) * (span / 256)).astype(np.uint16)
            for image in images
        )
        assert compute_recall(deep_images) == pytest.approx(expected, abs=0.02)
