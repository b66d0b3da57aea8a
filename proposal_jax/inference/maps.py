"""Per-pixel results in each image's own pixels: contours, symmetry axes and superpixels."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from proposal_jax.caching.models import load_cached_network
from proposal_jax.caching.programs import get_cached_program
from proposal_jax.core.model import WORKING_SIZE
from proposal_jax.data.images import ImageLike
from proposal_jax.errors import InputError, validate_integer
from proposal_jax.forking import validate_process
from proposal_jax.inference import preprocessing
from proposal_jax.inference.tiling import TILE_SIDE, read_working_view, split_into_tiles
from proposal_jax.methods.sas.search import CELL_SIZE
from proposal_jax.methods.sas.superpixels import compute_superpixels
from proposal_jax.ops.boxes import AnyArray
from proposal_jax.ops.color import average_pool, convert_color
from proposal_jax.ops.edge_nms import ThinnedEdges, suppress_non_maximum_edges
from proposal_jax.registry import NetworkLike, load_network
from proposal_jax.utils.files import PathLike

if TYPE_CHECKING:
    from proposal_jax.networks.scsdn.model import Network

_WORKING_SIZE_BOUNDS = 32, 2048
_PADDING_MULTIPLE = 256  # so that maps of many sizes share a few compiled programs


class ContourSymmetryMaps(NamedTuple):
    """Each pixel's contour strength and symmetry-axis strength, from 0 to 1."""

    contour: Float[np.ndarray, "h w"]
    symmetry: Float[np.ndarray, "h w"]


def validate_working_size(working_size: int | None) -> None:
    """Raises `InputError` unless the networks can run at `working_size`."""
    if working_size is not None:
        validate_integer("working_size", working_size, *_WORKING_SIZE_BOUNDS)


@jax.jit
def _predict_maps(network: "Network", image: Array, size: Array) -> tuple[Array, ...]:
    return network.compute_maps(network.params, image, size)


def contour_and_symmetry(
    image: ImageLike, network: NetworkLike = "light", *, working_size: int | None = None
) -> ContourSymmetryMaps:
    """Predicts an image's contour and symmetry maps, before thinning.

    Args:
        image: a path, a PIL image, or an RGB array.
        network: `light`, `vgg16`, a trained network's directory, or one from `load_network`.
        working_size: the long side at which the network runs. By default an image is reduced to
            500, and a long one is tiled.

    Returns:
        Two float32 `[H, W]` maps, resized to the image.

    Raises:
        InputError: if the image, the network or `working_size` is invalid.
    """
    validate_working_size(working_size)
    return _compute_maps(
        image, functools.partial(_predict_maps, load_network(network)), working_size
    )


def load_map_predictor(
    network: str, trunk_dir: PathLike | None, working_size: int | None
) -> Callable[[ImageLike], ContourSymmetryMaps]:
    """Returns `contour_and_symmetry` as a function of the image, through the commands' cache."""
    validate_working_size(working_size)
    cached = load_cached_network(network, trunk_dir)
    if cached is None:
        loaded = load_network(network, trunk_dir=trunk_dir)
        return lambda image: contour_and_symmetry(image, loaded, working_size=working_size)
    program = get_cached_program(
        lambda params, inputs: cached.compute_maps(params, *inputs), repr(cached.compute_maps)
    )
    return lambda image: _compute_maps(
        image, lambda *inputs: program(cached.params, inputs), working_size
    )


def _compute_maps(
    image: ImageLike, predict: Callable[..., Sequence[Array]], working_size: int | None
) -> ContourSymmetryMaps:
    """Runs `predict(padded image, size)` on the image, or on each of its tiles."""
    view = read_working_view(image, working_size)
    maps = np.zeros((2, *view.pixels.shape[:2]), np.float32)
    for tile in [view] if working_size else split_into_tiles(view):
        height, width = tile.pixels.shape[:2]
        shape = preprocessing.get_bucket_shape((height, width), working_size or WORKING_SIZE)
        tile_maps = np.stack(jax.device_get(predict(*tile.pad(shape))))
        # A tile overwrites the previous one from the middle of their overlap.
        x0, y0 = (int(max(bound, 0)) for bound in tile.ownership.center_region[:2])
        x, y = tile.corner
        maps[:, y + y0 : y + height, x + x0 : x + width] = tile_maps[:, y0:height, x0:width]
    is_enlarged = view.scale.max() < 1
    interpolation = cv2.INTER_AREA if is_enlarged else cv2.INTER_LINEAR
    return ContourSymmetryMaps(
        *(cv2.resize(plane, view.image_size[::-1], interpolation=interpolation) for plane in maps)
    )


def thin(strength: Float[AnyArray, "h w"], size: Int[AnyArray, "2"] | None = None) -> ThinnedEdges:
    """Blurs a map slightly, and applies non-maximum suppression along each edge's normal.

    Args:
        strength: a contour or symmetry map. A JAX array stays on its device, under `jit` and `vmap`
            too; a NumPy array gives NumPy arrays.
        size: a padded map's true (height, width). The padding is never read, and becomes zeros.

    Returns:
        The thinned `strength`, and the angle of the `normal`.

    Raises:
        InputError: if `strength` is not a non-empty 2D array.
    """
    validate_process()
    if strength.ndim != 2 or not strength.size:
        raise InputError(f"a map must be [H, W], not {list(strength.shape)}")
    height, width = strength.shape
    true_size = np.array([height, width], np.int32) if size is None else size
    if isinstance(strength, jax.Array):
        return suppress_non_maximum_edges(strength, true_size)
    padded = np.pad(strength, ((0, -height % _PADDING_MULTIPLE), (0, -width % _PADDING_MULTIPLE)))
    planes = suppress_non_maximum_edges(padded, true_size)
    return ThinnedEdges(*(np.array(plane)[:height, :width] for plane in planes))


@functools.partial(jax.jit, static_argnums=2)
def _compute_cell_labels(image: Array, size: Array, count: int) -> Array:
    rgb = jnp.stack([average_pool(image[:, :, channel], size, CELL_SIZE) for channel in range(3)])
    return compute_superpixels(convert_color(rgb, "lab"), -(-size // CELL_SIZE), count)


def superpixels(image: ImageLike, count: int = 500) -> Int[np.ndarray, "h w"]:
    """Segments an image into regions of similar color, as `sas` does in Lab.

    Args:
        image: a path, a PIL image, or an RGB array.
        count: the maximum number of regions.

    Returns:
        An `[H, W]` map of labels from 0.

    Raises:
        InputError: if the image or `count` is invalid.
    """
    validate_integer("count", count, 1, (TILE_SIDE // CELL_SIZE) ** 2)
    validate_process()
    view = read_working_view(image)
    height, width = view.pixels.shape[:2]
    shape = height + -height % TILE_SIDE, width + -width % TILE_SIDE
    cell_labels = np.asarray(_compute_cell_labels(*view.pad(shape), count))
    labels = cell_labels.repeat(CELL_SIZE, axis=0).repeat(CELL_SIZE, axis=1)[:height, :width]
    return preprocessing.resize_labels(labels, labels.shape, view.image_size)
