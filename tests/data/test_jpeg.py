import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import proposal_jax as pj
from proposal_jax.data.images import open_reduced_image
from proposal_jax.inference.tiling import read_views, read_whole_view, read_working_view

VARIANTS = [
    ("RGB", {}),
    ("RGB", {"progressive": True}),
    ("RGB", {"subsampling": 0, "keep_rgb": True}),
    ("L", {}),
    ("CMYK", {}),
    ("RGB", {"format": "MPO", "save_all": True, "append_images": [Image.new("RGB", (8, 8))]}),
]


def make_waves(width, height):
    """Returns an image whose red is a sine of x, and whose green is a sine of y."""
    x, y = np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)
    channels = np.sin(x / 12), np.sin(y / 12), 0 * x
    return Image.fromarray((128 + 100 * np.dstack(channels)).round().astype(np.uint8))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("length", [75, 149])
def test_open_reduced_image_odd_size_spans_displayed_image(tmp_path, orientation, length):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    make_waves(601, 409).save(tmp_path / "a.jpg", exif=exif, quality=98, subsampling=0)
    with Image.open(tmp_path / "a.jpg") as image:
        displayed = ImageOps.exif_transpose(image)
    with open_reduced_image(tmp_path / "a.jpg", lambda size: length) as (pixels, size):
        assert size == displayed.size[::-1]
        assert max(pixels.shape) == length
        expected = cv2.resize(
            np.float32(displayed), pixels.shape[1::-1], interpolation=cv2.INTER_AREA
        )
    # A shift by one pixel of the original would give a mean error of 3.5.
    assert np.abs(pixels - expected).mean() < 2


@pytest.mark.parametrize(("mode", "options"), VARIANTS)
def test_open_reduced_image_any_color_mode_matches_full_decoding(tmp_path, mode, options):
    make_waves(400, 300).convert(mode).save(tmp_path / "a.jpg", quality=95, **options)
    expected = pj.read_image(tmp_path / "a.jpg").reshape(75, 4, 100, 4, 3).mean(axis=(1, 3))
    with open_reduced_image(tmp_path / "a.jpg", lambda size: 100) as decoded:
        assert np.abs(decoded.pixels - expected).mean() < 2


@pytest.fixture(scope="module")
def large_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "a.jpg"
    make_waves(2243, 1201).save(path, quality=95)
    return path


@pytest.mark.parametrize("working_size", [None, 550])
def test_read_views_reduced_jpeg_has_geometry_of_full_image(large_path, working_size):
    model = pj.load("cascade", working_size=working_size)
    labels = np.arange(1201 * 2243).reshape(1201, 2243) // 5000
    with Image.open(large_path) as image:
        expected_views = read_views(model, image, labels)
        assert image.size == (2243, 1201)
    for view, expected in zip(read_views(model, large_path, labels), expected_views, strict=True):
        assert 0 < np.abs(view.pixels.astype(int) - expected.pixels).mean() < 3
        np.testing.assert_equal(view[1:], expected[1:])


def test_read_views_reduced_jpeg_equals_other_readers(large_path):
    (expected,) = read_views(pj.load("cascade"), large_path)
    for read_view in (read_whole_view, read_working_view):
        np.testing.assert_equal(read_view(large_path), expected)


def test_propose_truncated_large_jpeg_raises(large_path, tmp_path):
    (tmp_path / "a.jpg").write_bytes(large_path.read_bytes()[:50_000])
    with pytest.raises(pj.InputError, match=r"a\.jpg: cannot read the image: .*truncated"):
        pj.propose(tmp_path / "a.jpg", "cascade")
