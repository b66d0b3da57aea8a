"""Methods with settings that have a name in the scripts."""

from typing import Any

from proposal_jax.core.model import Model
from proposal_jax.registry import load

# Where Ke et al. leave a choice open, it was made on images 600 to 900 of VOC2007 val.
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "closest_to_paper": (
        "contour_symmetry_vgg16",
        {
            "felzenszwalb": True,
            "search": "quality",
            "mixes": ("all_distance", "no_colour_distance", "fill", "size"),
            "keep_unaligned": True,
            "hollow": False,
            "nms_threshold": 0.72,
        },
    ),
}


def load_method(name: str, max_proposals: int, trunk_dir: str | None) -> Model:
    """Returns the model of a preset, a method's name or a model directory."""
    method, settings = PRESETS.get(name, (name, None))
    return load(method, max_proposals, settings=settings, trunk_dir=trunk_dir)
