"""The signatures of a model's stages, and adapters that join the stages of two models.

The adapters compare by value, so equal combinations share their compiled programs.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from jaxtyping import Array, Int, UInt8

from proposal_jax.ops.nms import PaddedProposals

FeatureExtractor = Callable[..., Any]
CandidateGenerator = Callable[[Any], tuple[Array, Array]]
BoxFunction = Callable[[Any, Array], Array]  # a scorer or a box regressor
Selector = Callable[[PaddedProposals, int], PaddedProposals]


class CombinedFeatures(NamedTuple):
    """One image, with the features of the candidates' model and of the scorer's."""

    image: UInt8[Array, "h w 3"]
    size: Int[Array, "2"]
    candidates: Any
    scorer: Any


@dataclasses.dataclass(frozen=True)
class Extractor:
    """A `features` stage that ignores superpixels unless it accepts them."""

    function: FeatureExtractor
    accepts_superpixels: bool

    def __call__(self, params: Any, image: Array, size: Array, labels: Array | None) -> Any:
        if labels is None or not self.accepts_superpixels:
            return self.function(params, image, size)
        return self.function(params, image, size, labels)


@dataclasses.dataclass(frozen=True)
class CombinedExtractor:
    """The `features` stage that gives `CombinedFeatures`."""

    candidates: Extractor
    scorer: Extractor

    def __call__(
        self, params: Mapping[str, Any], image: Array, size: Array, labels: Array | None = None
    ) -> CombinedFeatures:
        return CombinedFeatures(
            image,
            size,
            self.candidates(params["candidates"], image, size, labels),
            self.scorer(params["scorer"], image, size, labels),
        )


@dataclasses.dataclass(frozen=True)
class BranchStage[Result]:
    """Runs a stage on its own model's part of `CombinedFeatures`."""

    function: Callable[..., Result]
    branch: Literal["candidates", "scorer"]

    def __call__(self, features: CombinedFeatures, *arguments: Array) -> Result:
        return self.function(getattr(features, self.branch), *arguments)


def forward_params(params: Any, image: Array, size: Array) -> Any:
    """The `features` stage of a `ParametricScorer`, which needs only its parameters."""
    return params


@dataclasses.dataclass(frozen=True)
class ParametricScorer:
    """Calls `(params, features, boxes)` with the features of the candidates' model."""

    function: Callable[[Any, Any, Array], Array]

    def __call__(self, features: CombinedFeatures, boxes: Array) -> Array:
        return self.function(features.scorer, features.candidates, boxes)
