"""One image's proposals, on the host."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from proposal_jax.core.filtering import BoxFilter, make_box_filter
from proposal_jax.errors import InputError

_PRINTED_ROW_COUNT = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Proposals:
    """One image's `(x0, y0, x1, y1)` boxes and their scores, best first.

    It slices like a list, and converts to an array of its boxes.

    Attributes:
        image_size: (height, width) of the image that the boxes refer to, if known.
    """

    boxes: Float[np.ndarray, "n 4"]
    scores: Float[np.ndarray, "n"]
    image_size: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: int | slice | np.ndarray) -> "Proposals":
        boxes = self.boxes[rows].reshape(-1, 4)
        return Proposals(boxes, self.scores[rows].reshape(-1), self.image_size)

    def filter(
        self,
        *,
        min_score: float | None = None,
        max_score_gap: float | None = None,
        max_iou: float | None = None,
        max_containment: float | None = None,
        max_area_fraction: float | None = None,
        smallest_side: float | None = None,
        largest_side: float | None = None,
        widest_aspect: float | None = None,
        distinct: bool = False,
    ) -> "Proposals":
        """Returns the proposals within the given limits, in their order and with their scores.

        The overlap limits apply last, greedily from the best box down.

        Args:
            min_score: the lowest score.
            max_score_gap: the largest difference from the score of the best box that is kept.
            max_iou: the highest IoU with a better box that is kept.
            max_containment: the highest intersection with such a box, as a fraction of the smaller
                of the two. It drops both the parts of a kept box and the groups around it.
            max_area_fraction: the largest area, as a fraction of the image's.
            smallest_side: the shortest side, in pixels.
            largest_side: the longest side, in pixels.
            widest_aspect: the highest ratio of the long side to the short one.
            distinct: whether limits that are not given take a preset for non-overlapping objects.

        Raises:
            InputError: if a limit is out of range, or one on the area lacks `image_size`.
        """
        box_filter = make_box_filter(
            distinct,
            min_score=min_score,
            max_score_gap=max_score_gap,
            max_iou=max_iou,
            max_containment=max_containment,
            max_area_fraction=max_area_fraction,
            smallest_side=smallest_side,
            largest_side=largest_side,
            widest_aspect=widest_aspect,
        )
        return self.apply_filter(box_filter)

    def apply_filter(self, box_filter: BoxFilter, max_count: int | None = None) -> "Proposals":
        """Returns the best `max_count` proposals that pass `box_filter`."""
        return self[box_filter.select_rows(self.boxes, self.scores, self.image_size, max_count)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.boxes, dtype, copy=copy)

    def __repr__(self) -> str:
        lines = (" ".join(cell.rjust(8) for cell in row) for row in self._format_table())
        return "\n".join([f"{len(self)} proposals", *lines])

    def _repr_markdown_(self) -> str:
        header, *rows = self._format_table()
        lines = (f"| {' | '.join(row)} |" for row in (header, ["--:"] * len(header), *rows))
        return "\n".join([f"{len(self)} proposals", "", *lines])

    def _format_table(self) -> list[list[str]]:
        rows = [
            [*(f"{coordinate:.1f}" for coordinate in box), f"{score:.3f}"]
            for box, score in zip(self.boxes[:_PRINTED_ROW_COUNT], self.scores, strict=False)
        ]
        ellipsis = [["..."]] if len(self) > len(rows) else []
        return [["x0", "y0", "x1", "y1", "score"], *rows, *ellipsis]


BoxesLike = Proposals | ArrayLike


def convert_to_boxes(boxes: BoxesLike, dtype: type = np.float32) -> Float[np.ndarray, "n 4"]:
    """Returns a validated `[N, 4]` copy of the boxes that a user passes."""
    try:
        array: np.ndarray = np.array(boxes, dtype)
    except (ValueError, TypeError) as error:
        raise InputError("boxes must be an [N, 4] array of numbers") from error
    if array.shape == (0,):
        array = array.reshape(0, 4)
    if array.ndim != 2 or array.shape[1] != 4:
        raise InputError(f"boxes must be [N, 4], not {list(array.shape)}")
    is_valid = np.isfinite(array).all(axis=1) & (array[:, 2:] >= array[:, :2]).all(axis=1)
    if not is_valid.all():
        row = is_valid.argmin()
        raise InputError(f"box {row} is {array[row].tolist()}, which is not (x0, y0, x1, y1)")
    return array
