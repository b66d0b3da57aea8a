"""Combines one method's candidates with another's scorer."""

from proposal_jax.core.model import Model
from proposal_jax.core.stages import BranchStage, CombinedExtractor, Extractor
from proposal_jax.errors import InputError
from proposal_jax.registry import Method, load


def combine_models(*, candidates: Method, scorer: Method) -> Model:
    """Combines any two methods into one pure, jittable model.

    Args:
        candidates: the method, directory or model that gives the boxes, `max_proposals` and
            `working_size`.
        scorer: the one that scores and selects them.

    Returns:
        A model whose `params` are `{"candidates": ..., "scorer": ...}`.

    Raises:
        InputError: if either cannot be loaded, or if they need different Felzenszwalb superpixels.
    """
    candidate_model = load(candidates)
    scorer_model = load(scorer)
    segmenter = candidate_model.segmenter or scorer_model.segmenter
    if scorer_model.segmenter not in (None, segmenter):
        raise InputError(
            "candidates and scorer both set felzenszwalb, so they need the same search and spaces"
        )

    def make_extractor(model: Model) -> Extractor:
        """The label maps of a segmenter suit only the model that it belongs to."""
        return Extractor(model.features, model.accepts_superpixels and model.segmenter == segmenter)

    box_regressor = None
    if scorer_model.box_regressor:
        box_regressor = BranchStage(scorer_model.box_regressor, "scorer")
    elif candidate_model.box_regressor:
        box_regressor = BranchStage(candidate_model.box_regressor, "candidates")
    return Model(
        params={"candidates": candidate_model.params, "scorer": scorer_model.params},
        features=CombinedExtractor(make_extractor(candidate_model), make_extractor(scorer_model)),
        candidates=BranchStage(candidate_model.candidates, "candidates"),
        scorer=BranchStage(scorer_model.scorer, "scorer"),
        select=scorer_model.select,
        trained_on=f"candidates: {candidate_model.trained_on}; scorer: {scorer_model.trained_on}",
        max_proposals=candidate_model.max_proposals,
        working_size=candidate_model.working_size,
        accepts_superpixels=candidate_model.accepts_superpixels or scorer_model.accepts_superpixels,
        segmenter=segmenter,
        box_regressor=box_regressor,
        uses_size_buckets=candidate_model.uses_size_buckets or scorer_model.uses_size_buckets,
    )
