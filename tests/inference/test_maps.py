import dataclasses

import jax
import numpy as np
import pytest
from skimage import data

import proposal_jax as pj
from lib.boundary_metrics import TOLERANCES, BoundaryEvaluation, count_matches
from proposal_jax.checkpoints.io import WEIGHTS_DIRECTORY, restore_checkpoint, save_checkpoint
from proposal_jax.data.bsds import read_bsds, read_symmax
from proposal_jax.inference.preprocessing import get_bucket_shape, pad_batch
from proposal_jax.networks.scsdn.settings import SCSDN_PRESETS, ScsdnSettings
from proposal_jax.ops.platform import assume_accelerator
from proposal_jax.registry import NETWORKS


@pytest.mark.parametrize(
    "shape",
    [
        (300, 732),
        (1501, 2003),
        *(pytest.param(shape, marks=pytest.mark.slow) for shape in [(1, 1), (3, 7), (4000, 40)]),
    ],
    ids=str,
)
def test_contour_and_symmetry_any_size_matches_image(photo, shape):
    for item in pj.contour_and_symmetry(np.tile(photo, (14, 5, 1))[: shape[0], : shape[1]]):
        assert item.shape == shape
        assert item.dtype == np.float32
        assert item.min() >= 0
        assert item.max() <= 1


@pytest.mark.parametrize("side", [32, 100, 500, 513])
def test_get_bucket_shape_all_sizes_share_five_shapes(side):
    shapes = np.random.default_rng(0).integers(1, side + 1, (500, 2))
    batch = np.array([get_bucket_shape(shape, side) for shape in shapes])
    assert len(np.unique(batch, axis=0)) <= 5
    assert (batch >= shapes).all()


@pytest.mark.parametrize(
    ("shape", "cpu_bucket", "accelerator_bucket"),
    [
        ((96, 128), (128, 128), (256, 256)),
        ((129, 100), (256, 256), (256, 256)),
        ((375, 500), (384, 500), (500, 500)),
        ((500, 384), (500, 384), (500, 500)),
        ((385, 385), (500, 500), (500, 500)),
    ],
)
def test_get_bucket_shape_each_platform_gives_its_smallest(shape, cpu_bucket, accelerator_bucket):
    assert get_bucket_shape(shape, 500) == cpu_bucket
    with assume_accelerator():
        assert get_bucket_shape(shape, 500) == accelerator_bucket


@pytest.mark.slow
def test_contour_and_symmetry_bar_has_outline_and_axis(network_name):
    image = data.grass()[:200, :300, None] // 8 + np.array([40, 110, 40], np.uint8)
    image[90:110, 40:260] = (220, 170, 120)
    contour, symmetry = pj.contour_and_symmetry(image, network_name, working_size=300)
    contour, symmetry = (item[:, 100:200].mean(axis=1) for item in (contour, symmetry))
    assert abs(contour[:100].argmax() - 89.5) < 2
    assert abs(contour[100:].argmax() - 9.5) < 2
    assert abs(symmetry.argmax() - 99.5) < 4
    assert contour.max() > 10 * contour[100]
    assert symmetry[100] > 5 * symmetry[90]


def test_contour_and_symmetry_enlarged_image_gives_enlarged_maps():
    small = data.coffee()[:375, :500]
    large = pj.contour_and_symmetry(small.repeat(3, axis=0).repeat(3, axis=1))
    np.testing.assert_allclose(
        np.array(large)[:, 1::3, 1::3], pj.contour_and_symmetry(small), atol=1e-3
    )


@pytest.mark.slow
def test_network_apply_padding_and_batch_leave_maps_unchanged(network_name, photo):
    network = pj.load_network(network_name)
    images = [photo[50:87, 100:201], photo[100:205, 150:214]]
    batch, sizes = pad_batch(images, (105, 150), 2)
    for padded, (height, width) in zip(batch, sizes, strict=True):
        padded[height:] = 255
        padded[:, width:] = 77
    together = np.stack(jax.jit(network.apply)(network.params, batch, sizes), axis=1)
    for image, maps, (height, width) in zip(images, together, sizes, strict=True):
        alone = pj.contour_and_symmetry(image, network, working_size=max(height, width))
        np.testing.assert_allclose(maps[:, :height, :width], alone, atol=1e-4)
        assert not maps[:, height:].any()
        assert not maps[:, :, width:].any()


@pytest.mark.slow
def test_network_apply_lowers_for_accelerators_in_full_precision(network_name):
    network = pj.load_network(network_name)

    def thinned(params, images, sizes):
        return [jax.vmap(pj.thin)(item, sizes) for item in network.apply(params, images, sizes)]

    program = jax.jit(thinned).trace(network.params, *pad_batch([], 64, 2))
    for platform in ("cuda", "tpu"):
        text = program.lower(lowering_platforms=(platform,)).as_text()
        products = [line for line in text.splitlines() if ".convolution" in line or ".dot_" in line]
        assert "callback" not in text
        assert products
        assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("name", NETWORKS)
def test_shipped_branches_are_small_and_match_their_preset(name):
    stored = restore_checkpoint(NETWORKS[name])
    assert sum(path.stat().st_size for path in NETWORKS[name].rglob("*") if path.is_file()) < 4e6
    assert ScsdnSettings(**stored.settings) == SCSDN_PRESETS[name]
    assert "no boxes" in stored.trained_on
    assert not any(array.startswith("trunk") for array in stored.arrays)


def test_maps_invalid_argument_is_named(photo, tmp_path):
    for working_size in (0, 10**5, 300.5):
        with pytest.raises(pj.InputError, match="working_size must be an integer from 32"):
            pj.contour_and_symmetry(photo, working_size=working_size)
    with pytest.raises(pj.InputError, match=r"nor a network \(light, vgg16\)"):
        pj.contour_and_symmetry(photo, "vgg")
    with pytest.raises(pj.InputError, match="is a cascade, not a contour network"):
        pj.load_network(WEIGHTS_DIRECTORY / "cascade")
    with pytest.raises(pj.InputError, match="not a proposal method"):
        pj.load(NETWORKS["light"])
    stored = restore_checkpoint(NETWORKS["light"])
    fewer = dict(list(stored.arrays.items())[1:])
    save_checkpoint(dataclasses.replace(stored, arrays=fewer), tmp_path / "odd")
    with pytest.raises(pj.InputError, match="the arrays do not fit"):
        pj.load_network(tmp_path / "odd")


@pytest.mark.slow
@pytest.mark.parametrize(("branch", "min_ods"), [("contour", 0.72), ("symmetry", 0.35)])
def test_contour_and_symmetry_real_images_reach_ods(network_name, data_dir, branch, min_ods):
    bsds = data_dir / "BSDS500"
    counts = []
    if branch == "contour":
        photo_paths = read_bsds(bsds, "test", 5)
    else:
        photo_paths = read_symmax(data_dir / "SYMMAX300", bsds, "test", 5)
    for photo in photo_paths:
        thinned = pj.thin(
            getattr(pj.contour_and_symmetry(photo.image, network_name), branch)
        ).strength
        thresholds = np.linspace(0.2, 0.45, 6)
        counts.append(
            count_matches(np.asarray(thinned), photo.ground_truth, thresholds, TOLERANCES[branch])
        )
    assert BoundaryEvaluation(np.stack(counts)).compute_ods() > min_ods
