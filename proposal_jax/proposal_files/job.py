"""The inputs that determine a proposal file, and its division into shards."""

import dataclasses
import importlib.metadata
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from proposal_jax.core.filtering import BoxFilter
from proposal_jax.core.model import Model
from proposal_jax.data.entries import ImageSource
from proposal_jax.inference.runner import pad_views
from proposal_jax.inference.tiling import read_views
from proposal_jax.ops.platform import assume_platform
from proposal_jax.proposal_files.masks import MaskExport
from proposal_jax.registry import DEFAULT_METHOD, METHODS
from proposal_jax.utils.files import compute_checksum, compute_tree_checksum

if TYPE_CHECKING:
    from proposal_jax.methods.masks.model import MaskHead


class Shard(NamedTuple):
    """The images whose index modulo `total` is `rank`."""

    rank: int
    total: int

    def get_path(self, output: Path) -> Path:
        """Returns the path of this shard of `output`."""
        return output.with_name(f"{output.name}.{self.rank}-of-{self.total}")


@dataclasses.dataclass(frozen=True)
class Job:
    """All inputs that determine the proposals.

    Attributes:
        method: the method name or model directory that `model` was loaded from, or for any other
            model a name with its `fingerprint_program`.
        exif: whether to apply the EXIF orientation.
        mask_head: adds masks to the output, but changes no proposal.
    """

    source: ImageSource
    method: str
    model: Model
    box_filter: BoxFilter
    exif: bool
    mask_head: "MaskHead | None" = None

    def get_mask_export(self) -> MaskExport | None:
        """Returns how to add masks to the output, if it has any."""
        if self.mask_head is None:
            return None
        paths = {entry.id: entry.path for entry in self.source.entries}
        return MaskExport(self.mask_head, lambda image: paths[image.id])

    def get_metadata(self) -> dict[str, Any]:
        """Returns the parameters that apply to every image, as JSON data without local paths."""
        model = self.model
        spec = next(
            (row for row in METHODS.values() if type(row.settings) is type(model.settings)), None
        )
        settings = dataclasses.asdict(model.settings) if spec else {}
        if "network" in settings:
            settings["network"] = Path(settings["network"]).name
        metadata = {
            "method": Path(self.method).name,
            "settings": settings,
            "trained_on": model.trained_on,
            "weights_crc32": compute_tree_checksum(model.params),
            "max_proposals": model.max_proposals,
            "working_size": model.working_size,
            "filter": self.box_filter.active_limits,
            "exif": self.exif,
            "results_version": (spec or METHODS[DEFAULT_METHOD]).results_version,
            "version": importlib.metadata.version("proposal_jax"),
        }
        return json.loads(json.dumps(metadata))


def fingerprint_program(model: Model) -> int:
    """Returns a checksum of the traced `model.apply`, which covers a user's stages and closures."""
    batch = pad_views(model, read_views(model, np.zeros((32, 32, 3), np.uint8)), 1)
    with assume_platform():
        program = jax.jit(model.apply).lower(model.params, *batch)
    return compute_checksum([program.as_text().encode()])
