"""Adds masks to a data set's proposals while they are exported."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from proposal_jax.data.images import ImageError
from proposal_jax.inference.masks import Polygon, segment_boxes
from proposal_jax.proposal_files.records import ImageKey, ImageRecord, ProposalDataset
from proposal_jax.utils.files import PathLike

if TYPE_CHECKING:
    from proposal_jax.methods.masks.model import MaskHead


class MaskExport(NamedTuple):
    """The mask head, and where the images are."""

    head: "MaskHead"
    get_image_path: Callable[[ImageKey], PathLike]

    def attach_masks(self, dataset: ProposalDataset) -> ProposalDataset:
        """Returns `dataset` with `predict_outlines`, at its working size and EXIF setting."""
        metadata = dataset.metadata

        def predict_outlines(record: ImageRecord) -> list[list[Polygon]]:
            if not len(record.proposals):
                return []
            path = self.get_image_path(record.name)
            masks = segment_boxes(
                path, record.proposals, self.head, metadata.get("working_size"), metadata["exif"]
            )
            if masks.image_size != record.size:
                sizes = (f"{width}x{height}" for height, width in (masks.image_size, record.size))
                raise ImageError(path, "is {}, but its proposals are for {}".format(*sizes))
            return masks.to_polygons()

        return dataclasses.replace(
            dataset,
            metadata=metadata | {"masks_trained_on": self.head.trained_on},
            predict_outlines=predict_outlines,
        )
