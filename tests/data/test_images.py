import io
import threading
import time

import cv2
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from proposal_jax import InputError
from proposal_jax.data import images
from proposal_jax.data.images import read_image, read_image_size
from proposal_jax.utils.parallel import map_in_parallel


@pytest.mark.parametrize(
    "convert",
    [
        Image.fromarray,
        jnp.asarray,
        lambda pixels: pixels / 255,
        lambda pixels: pixels * np.uint16(257),
        lambda pixels: np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)]),
    ],
    ids=["pil", "jax", "float", "uint16", "rgba"],
)
def test_read_image_any_input_type_gives_same_pixels(photo, convert):
    np.testing.assert_array_equal(read_image(convert(photo)), photo)


@pytest.mark.parametrize("depth", [np.uint8(1), np.uint16(257)])
def test_read_image_gray_file_becomes_rgb(photo, tmp_path, depth):
    Image.fromarray(photo[..., 0] * depth).save(tmp_path / "gray.png")
    np.testing.assert_array_equal(read_image(tmp_path / "gray.png"), photo[..., [0, 0, 0]])


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_read_image_exif_orientation_is_applied(photo, tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / f"rotated.{suffix}"
    Image.fromarray(np.rot90(photo)).save(path, exif=exif)
    np.testing.assert_array_equal(read_image(path), photo)


@pytest.mark.parametrize("byte_count", [0, 10, 3000])
def test_read_image_truncated_file_is_named(photo, tmp_path, byte_count):
    buffer = io.BytesIO()
    Image.fromarray(photo).save(buffer, "jpeg")
    (tmp_path / "truncated.jpg").write_bytes(buffer.getvalue()[:byte_count])
    with pytest.raises(InputError, match=r"truncated\.jpg: "):
        read_image(tmp_path / "truncated.jpg")


@pytest.mark.parametrize(
    "array",
    [
        np.zeros((3, 50, 50), np.uint8),
        np.zeros((0, 5, 3), np.uint8),
        np.full((5, 5, 3), np.nan),
        np.full((5, 5, 3), 1j),
        None,
    ],
)
def test_read_image_invalid_array_is_refused(array):
    with pytest.raises(InputError, match="must be"):
        read_image(array)


def make_exif(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


@pytest.mark.parametrize("value", range(1, 9))
def test_read_image_every_orientation_equals_pillow(photo, tmp_path, value):
    Image.fromarray(photo[:40, :60]).save(path := tmp_path / "a.jpg", exif=make_exif(value))
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_image(path), ImageOps.exif_transpose(image))
        np.testing.assert_array_equal(read_image(path, exif=False), image)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("palette.png", "P", {"transparency": bytes([255, 255])}),
        ("alpha.png", "RGBA", {}),
        ("cmyk.tif", "CMYK", {}),
        ("UPPERCASE.BMP", "RGB", {}),
        ("写真 é.webp", "RGB", {"lossless": True}),
        ("really a png.jpg", "RGB", {"format": "png"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_read_image_mode_and_name_variants_give_same_pixels(photo, tmp_path, name, mode, options):
    quantized = Image.fromarray(photo).quantize(200)
    (quantized if mode == "P" else quantized.convert("RGB").convert(mode)).save(
        tmp_path / name, **options
    )
    np.testing.assert_array_equal(read_image(tmp_path / name), quantized.convert("RGB"))


def test_read_image_16_bit_progressive_and_cmyk_files_equal_baseline(photo, tmp_path):
    for name in ("deep.png", "deep.tif"):
        cv2.imwrite(str(tmp_path / name), photo[:, :, ::-1] * np.uint16(257))
        np.testing.assert_array_equal(read_image(tmp_path / name), photo)
    Image.fromarray(photo).save(tmp_path / "plain.jpg")
    Image.fromarray(photo).save(tmp_path / "slow.jpg", progressive=True)
    np.testing.assert_array_equal(
        read_image(tmp_path / "slow.jpg"), read_image(tmp_path / "plain.jpg")
    )
    Image.fromarray(photo).convert("CMYK").save(tmp_path / "print.jpg", quality=100)
    np.testing.assert_allclose(read_image(tmp_path / "print.jpg"), photo.astype(int), atol=3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("side", "message"), [(15_000, "truncated"), (23_000, "500,000,000"), (60_000, "500,000,000")]
)
def test_read_image_pixel_limit_is_checked_before_decoding(tmp_path, side, message):
    (tmp_path / "huge.pgm").write_bytes(f"P4 {side} {side} ".encode() + bytes(99))
    original_limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(InputError, match=f"huge.pgm: .*{message}"):
        read_image(tmp_path / "huge.pgm")
    assert original_limit == Image.MAX_IMAGE_PIXELS


def test_read_image_postscript_is_refused(tmp_path):
    Image.new("RGB", (5, 5)).save(tmp_path / "a.jpg", "eps")
    with pytest.raises(InputError, match="not an image in a known format"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_read_image_malformed_exif_applies_no_orientation(photo, tmp_path, name):
    Image.fromarray(photo).save(tmp_path / name, exif=b"Exif\0\0" + bytes(20))
    assert read_image(tmp_path / name).shape == photo.shape


def test_read_image_png_with_exif_after_pixels_is_rotated(photo, tmp_path):
    Image.fromarray(np.rot90(photo)).save(path := tmp_path / "a.png")
    chunk = io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"eXIf", make_exif(6).tobytes()[6:])
    content = path.read_bytes()
    path.write_bytes(content[:-12] + chunk.getvalue() + content[-12:])
    np.testing.assert_array_equal(read_image(path), photo)


@pytest.mark.parametrize("value", [1, 3, 6])
@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "L"), ("a.tif", "L"), ("a.tif", "I;16")])
def test_read_image_size_equals_decoded_size(photo, tmp_path, name, mode, value):
    Image.fromarray(photo[..., 0]).convert(mode).save(tmp_path / name, exif=make_exif(value))
    expected = (451, 300) if value == 6 else (300, 451)
    assert read_image_size(tmp_path / name) == read_image(tmp_path / name).shape[:2] == expected


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_read_image_several_pages_are_refused_but_one_is_read(tmp_path, name):
    first, *others = (Image.new("L", (30, 20), level) for level in (10, 120, 250))
    first.save(tmp_path / name, save_all=True, append_images=others, lossless=True)
    with pytest.raises(InputError, match=r"has 3 (pages|frames).*image\.seek"):
        read_image(tmp_path / name)
    with Image.open(tmp_path / name) as image:
        image.seek(1)
        assert (read_image(image) == 120).all()


@pytest.mark.parametrize("is_thumbnail_first", [False, True])
def test_read_image_tiff_thumbnail_is_not_a_page(photo, tmp_path, is_thumbnail_first):
    first, second = map(
        Image.fromarray, [photo, photo[::4, ::4]][:: -1 if is_thumbnail_first else 1]
    )
    first.save(tmp_path / "a.tif", save_all=True, append_images=[second])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), photo)


@pytest.mark.parametrize("mode", ["RGB", "P", "I;16"])
def test_read_image_decoded_in_strips_equals_whole(photo, tmp_path, monkeypatch, mode):
    monkeypatch.setattr(images, "_LARGE_IMAGE_PIXELS", 2**20)
    image = Image.fromarray(np.tile(photo[..., 0], (5, 3))).convert(mode)
    image.save(tmp_path / "a.tif" if mode != "I;16" else tmp_path / "a.png")
    (path,) = tmp_path.iterdir()
    np.testing.assert_array_equal(read_image(path), image.convert("RGB"))


@pytest.mark.parametrize(("capacity_images", "expected"), [(0.5, 1), (2, 2)])
def test_open_image_threads_share_one_memory_budget(
    photo, tmp_path, monkeypatch, capacity_images, expected
):
    Image.fromarray(photo).save(tmp_path / "a.bmp")
    image_bytes = images._PEAK_BYTES_PER_PIXEL * 300 * 451
    monkeypatch.setattr(images._decoding_budget, "capacity_bytes", capacity_images * image_bytes)
    barrier = threading.Barrier(expected, timeout=60)
    active = set()

    def count_concurrent_images(index):
        with images.open_reduced_image(tmp_path / "a.bmp", max):
            active.add(index)
            barrier.wait()
            time.sleep(0.02)
            count = len(active)
            active.remove(index)
        return count

    assert max(map_in_parallel(count_concurrent_images, range(6), worker_count=6)) == expected
