"""Ke et al.'s Fig. 5. The paper's steps share one search and one pair of maps."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from matplotlib.figure import Figure

from lib import bootstrap
from lib.bootstrap import TABLE_IOU
from lib.fingerprints import fingerprint_model
from lib.presets import PRESETS
from lib.result_cache import PartResult, Workdir, concatenate_parts
from proposal_jax.core.model import Model
from proposal_jax.data.annotations import Annotation
from proposal_jax.evaluation import plots
from proposal_jax.evaluation.metrics import (
    MAX_REPORTED_COUNT,
    Evaluation,
    concatenate_evaluations,
    match_image,
)
from proposal_jax.inference.api import propose
from proposal_jax.inference.runner import PaddedBatch, pad_views
from proposal_jax.inference.tiling import add_superpixels, read_whole_view
from proposal_jax.methods.contour_symmetry.model import (
    ContourSymmetryFeatures,
    Scoring,
    get_scoring,
)
from proposal_jax.methods.sas.model import SasFeatures, compute_depth_scores
from proposal_jax.methods.sas.search import (
    RegionCandidates,
    align_regions,
    concatenate_variants,
    group_superpixels,
)
from proposal_jax.methods.sas.settings import SearchStrategy
from proposal_jax.ops.nms import PaddedProposals
from proposal_jax.ops.platform import assume_platform
from proposal_jax.registry import DEFAULT_METHOD, load
from proposal_jax.utils import parallel
from proposal_jax.utils.markdown import Row
from proposal_jax.utils.progress import Progress

_PAPER_METHOD, _PAPER_SETTINGS = PRESETS["closest_to_paper"]
_MEAN_MIXES = "all_mean", "no_colour_mean"
_SEARCH_SETTINGS = {
    "felzenszwalb": True,
    "sequential": True,
    "mixes": _PAPER_SETTINGS["mixes"],
    "nms_threshold": 0.99,
}


class Step(NamedTuple):
    """One curve, and the step that its gain is measured against."""

    method: str
    settings: dict[str, Any]
    baseline: str | None


STEPS = {
    "selective_search": Step(
        "sas", _SEARCH_SETTINGS | {"mixes": (*_MEAN_MIXES, "fill", "size")}, None
    ),
    "sas_similarity": Step("sas", _SEARCH_SETTINGS | {"mixes": ()}, "selective_search"),
    "sas": Step("sas", _SEARCH_SETTINGS, "selective_search"),
    "sas_pooled": Step(
        "sas", _SEARCH_SETTINGS | {"mixes": (*_MEAN_MIXES, *_PAPER_SETTINGS["mixes"])}, "sas"
    ),
    "sas_tightened": Step("sas", _SEARCH_SETTINGS | {"tighten": True}, "sas"),
    "with_contours": Step(
        _PAPER_METHOD, _PAPER_SETTINGS | {"symmetry_weight": 0}, "selective_search"
    ),
    "with_both": Step(_PAPER_METHOD, _PAPER_SETTINGS, "with_contours"),
    "only_aligned": Step(_PAPER_METHOD, _PAPER_SETTINGS | {"keep_unaligned": False}, "with_both"),
    "with_expansions": Step(
        _PAPER_METHOD, _PAPER_SETTINGS | {"expansions": (10, 20, 30, 40, 50)}, "with_both"
    ),
    # The sum of the map exponents falls from 2 to 1, so the other weights are halved.
    "default_without_symmetry": Step(
        DEFAULT_METHOD, {"symmetry_weight": 0, "nms_penalty": 3.5, "region_weight": 0.375}, None
    ),
    "default": Step(DEFAULT_METHOD, {}, "default_without_symmetry"),
}
_IMAGES_PER_PART = 50


def load_step_model(step: str, search: str, network: str, trunk_dir: str | None) -> Model:
    """Returns the model of one step. `search` and `network` apply only to the paper's steps."""
    method, settings, _ = STEPS[step]
    if method != DEFAULT_METHOD:
        settings = settings | {"search": search}
    if method == _PAPER_METHOD:
        settings = settings | {"network": network}
    return load(method, MAX_REPORTED_COUNT, settings=settings, trunk_dir=trunk_dir)


def _select_mixes(
    regions: RegionCandidates, strategy: SearchStrategy, mixes: Sequence[str]
) -> RegionCandidates:
    """Returns the rows that `group_superpixels` would give with only `mixes` of `strategy`."""
    indices = [*map(strategy.mixes.index, mixes), -1]  # the last row has the superpixels
    shape = len(strategy.spaces), len(strategy.mixes) + 1, -1
    offsets = np.cumsum(strategy.counts[:-1], dtype=int) * shape[0] * shape[1]
    levels = np.split(np.arange(len(regions.boxes)), offsets)
    rows = np.concatenate([level.reshape(shape)[:, indices].ravel() for level in levels])
    return RegionCandidates(*(field[rows] for field in regions))


@jax.jit
def _apply_with_shared_search(
    models: dict[str, Model], batch: PaddedBatch
) -> dict[str, PaddedProposals]:
    """Returns each model's proposals for a batch of one. They must have the same superpixels."""
    image, size, labels = jax.tree.map(lambda array: array[0], batch)
    all_mixes = {mix for model in models.values() for mix in model.settings.strategy.mixes}
    settings = dataclasses.replace(next(iter(models.values())).settings, mixes=sorted(all_mixes))
    all_regions, superpixel_boxes = group_superpixels(image, size, settings, labels)
    network_models = [model for model in models.values() if get_scoring(model)]
    if network_models:
        network_model = max(network_models, key=lambda model: model.settings.symmetry_weight)
        shared_scoring = cast(Scoring, get_scoring(network_model))
        maps = shared_scoring.predict_maps(network_model.params, image, size)
        tables = shared_scoring.build_score_tables(maps, size)[1]

    @functools.cache
    def get_regions(mixes: tuple[str, ...]) -> tuple[RegionCandidates, RegionCandidates]:
        """XLA removes the alignment unless a model reads it."""
        regions = _select_mixes(all_regions, settings.strategy, mixes)
        return regions, align_regions(regions, superpixel_boxes)

    def get_features(model: Model) -> ContourSymmetryFeatures | SasFeatures:
        regions, aligned = get_regions(model.settings.strategy.mixes)
        candidates = concatenate_variants(regions, aligned, superpixel_boxes, model.settings)
        if scoring := get_scoring(model):
            weighted = scoring.weight_candidates(candidates, image, size)
            model_tables = tables[: len(scoring.map_weights)]
            return ContourSymmetryFeatures(image, size, maps[0], maps[1], weighted, model_tables)
        return SasFeatures(image, size, candidates, compute_depth_scores(model.params, candidates))

    def apply_with_shared_features(model: Model) -> PaddedProposals:
        shared_model = model.replace(features=lambda *_: get_features(model))
        with assume_platform():
            return shared_model.apply(model.params, image[None], size[None])

    return {step: apply_with_shared_features(model) for step, model in models.items()}


def _evaluate_image(models: Mapping[str, Model], annotation: Annotation) -> list[Evaluation]:
    shared_models = {step: model for step, model in models.items() if model.segmenter}
    boxes = {
        step: propose(annotation.path, models[step]).boxes for step in models.keys() - shared_models
    }
    if shared_models:
        model = next(iter(shared_models.values()))
        view = add_superpixels(model, read_whole_view(annotation.path))
        results = jax.device_get(
            _apply_with_shared_search(shared_models, pad_views(model, [view], 1))
        )
        boxes |= {
            step: view.to_image(result.boxes[result.valid]) for step, result in results.items()
        }
    return [match_image(annotation, boxes[step], "dollar") for step in models]


def run_ablation(
    models: Mapping[str, Model], dataset: Sequence[Annotation], workdir: Workdir, progress: Progress
) -> dict[str, Evaluation]:
    """Returns each step's evaluation. `workdir` caches the results in parts of a few images."""

    def evaluate_part(images: Sequence[Annotation]) -> PartResult:
        stream = parallel.map_in_parallel(functools.partial(_evaluate_image, models), images)
        by_step = zip(*progress(stream, f"Images from {images[0].id}", len(images)), strict=True)
        return PartResult(dict(zip(models, map(concatenate_evaluations, by_step), strict=True)))

    config = {"models": {step: fingerprint_model(model) for step, model in models.items()}}
    return concatenate_parts(
        workdir.compute_in_parts("images", config, dataset, evaluate_part, _IMAGES_PER_PART)
    )


def tabulate_gains(results: Mapping[str, Evaluation]) -> list[Row]:
    """Returns the gain of each step whose baseline was run too."""
    pairs = [
        (step, str(STEPS[step].baseline)) for step in results if STEPS[step].baseline in results
    ]
    return bootstrap.tabulate_gains(results, pairs)


def plot_results(results: Mapping[str, Evaluation]) -> Figure:
    """Plots recall against the number of proposals, and against IoU."""
    panels = {
        f"IoU {TABLE_IOU}": {
            step: plots.compute_count_curve(result, TABLE_IOU) for step, result in results.items()
        },
        "1,000 proposals": {
            step: plots.compute_iou_curve(result, 1000) for step, result in results.items()
        },
    }
    return plots.plot_panels(panels, (plots.COUNT_LABEL, plots.IOU_LABEL), "Recall")
