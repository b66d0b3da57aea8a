"""The precision and recall of an image's first few boxes, under several filters."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from skimage import data, filters, measure, morphology

import proposal_jax as pj
from proposal_jax.core.filtering import DISTINCT_FILTER, BoxFilter
from proposal_jax.ops.boxes import box_iou
from proposal_jax.utils.markdown import Row

_COUNT = 10
_COIN_BOX_COUNT = 30
_GRID = {
    "max_score_gap": (2, 2.5, 3, 4),
    "max_containment": (0.3, 0.5, 0.7),
    "max_area_fraction": (0.5, 0.7, 0.9),
}


def find_coin_boxes() -> Float[np.ndarray, "24 4"]:
    """Returns the boxes of scikit-image's `coins`, by thresholding."""
    coins = data.coins()
    foreground = coins > filters.threshold_local(coins, 151, offset=-12)
    regions = measure.regionprops(measure.label(morphology.opening(foreground, morphology.disk(2))))
    corners = [region.bbox for region in regions if region.area > 500 and region.eccentricity < 0.7]
    return np.float32(corners)[:, [1, 0, 3, 2]]


def tabulate_filters(
    dataset: Sequence[pj.Annotation],
    proposals: Sequence[pj.Proposals],
    protocol: str,
    model: pj.Model,
    sweep: bool,
) -> list[Row]:
    """Returns a row without a filter, one for the preset and its variants, and any for the grid."""
    box_filters = {
        "none": BoxFilter(),
        "distinct": DISTINCT_FILTER,
        "distinct, any score": dataclasses.replace(DISTINCT_FILTER, max_score_gap=np.inf),
    }
    for values in itertools.product(*_GRID.values()) if sweep else ():
        limits = dict(zip(_GRID, values, strict=True))
        box_filters[str(limits)] = BoxFilter(**limits)
    coin_boxes = find_coin_boxes()
    coin_proposals = pj.propose(data.coins(), model)

    def build_row(name: str, box_filter: BoxFilter) -> Row:
        kept = [entry.apply_filter(box_filter, _COUNT) for entry in proposals]
        (metrics,) = pj.evaluate_precision(dataset, kept, protocol).tabulate_by_score([-np.inf])
        on_coins = coin_proposals.apply_filter(box_filter, _COIN_BOX_COUNT).boxes
        return {
            "filter": name,
            **{key: metrics[key] for key in ("boxes per image", "P0.5", "R0.5", "F1")},
            "coins": int((box_iou(coin_boxes, on_coins) >= 0.5).any(axis=1).sum()),
            "boxes on coins": len(on_coins),
        }

    return list(itertools.starmap(build_row, box_filters.items()))
