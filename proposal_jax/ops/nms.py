"""The selection stage of every method: top-k and non-maximum suppression, with static shapes."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from proposal_jax.ops.boxes import box_iou
from proposal_jax.ops.indexing import gather_rows
from proposal_jax.ops.platform import (
    SIMD_LANES,
    find_top_k,
    get_block_sizes,
    materialize,
    run_while_loop,
)


class PaddedProposals(NamedTuple):
    """Boxes on the device. After selection the valid ones come first, by descending score."""

    boxes: Float[Array, "... k 4"]
    scores: Float[Array, "... k"]
    valid: Bool[Array, "... k"]


def _mask_scores(proposals: PaddedProposals) -> Array:
    return jnp.where(proposals.valid & ~jnp.isnan(proposals.scores), proposals.scores, -jnp.inf)


def select_top_k(proposals: PaddedProposals, count: int) -> PaddedProposals:
    """Returns the `count` highest-scoring proposals, padded with zero boxes scored -inf."""
    scores, order = jax.lax.top_k(_mask_scores(proposals), min(count, len(proposals.scores)))
    padding = (0, count - len(scores))
    scores = jnp.pad(scores, padding, constant_values=-jnp.inf)
    valid = scores > -jnp.inf
    boxes = gather_rows(proposals.boxes, jnp.pad(order, padding))
    return PaddedProposals(jnp.where(valid[:, None], boxes, 0), scores, valid)


@dataclasses.dataclass(frozen=True)
class SoftNms:
    """Greedy Soft-NMS, as a model's `select` stage.

    A box is removed if its IoU with a selected box exceeds `iou_threshold`. Otherwise its score
    decays by up to `penalty`, quadratically in the excess of its maximum such IoU over
    `penalty_start_iou`. The first boxes thus overlap little, and later ones more. `penalty` is in
    the units of the model's scores. Of equal scores, the first is selected.
    """

    iou_threshold: float
    penalty: float = 0
    penalty_start_iou: float = 0.3

    def __call__(self, proposals: PaddedProposals, count: int) -> PaddedProposals:
        """Returns exactly `count` rows, in the order of selection."""
        return select_top_k(self.rescore(proposals, count), count)

    def rescore(self, proposals: PaddedProposals, count: int | Array) -> PaddedProposals:
        """Returns the same rows, with at least the first `count` selections valid and rescored.

        Each round takes a block of the best remaining boxes, and selects those that stay ahead of
        every box outside it. The result does not depend on the size of a block.
        """
        # The loop has no reverse-mode derivative, but it only subtracts a penalty from a score.
        selected = self._select_greedily(jax.lax.stop_gradient(proposals), count)
        scores = proposals.scores
        zeros = jnp.where(jnp.isfinite(scores), scores - jax.lax.stop_gradient(scores), 0)
        return PaddedProposals(proposals.boxes, selected + zeros, selected > -jnp.inf)

    def _select_greedily(self, proposals: PaddedProposals, count: int | Array) -> Float[Array, "n"]:
        """Returns the final score of each selected row, and -inf for the others."""
        padding = (0, -len(proposals.scores) % SIMD_LANES)
        scores = jnp.pad(_mask_scores(proposals), padding, constant_values=-jnp.inf)
        planes, scores = materialize((jnp.pad(proposals.boxes.T, ((0, 0), padding)), scores))
        box_count = len(scores)
        block_size = min(get_block_sizes().nms, box_count)

        def find_block(remaining: Array) -> tuple[Array, Array]:
            return find_top_k(remaining, block_size)

        def run_round(state: _State) -> _State:
            block_scores, index = state.block
            boxes = gather_rows(proposals.boxes, index)
            is_selected = block_scores > -jnp.inf
            if block_size > 1:
                decayed = self._decay(gather_rows(scores, index), box_iou(boxes, boxes))
                block_scores, is_selected = _resolve_block(block_scores, index, decayed)
            iou = box_iou(jnp.where(is_selected[:, None], boxes, 0), planes.T).max(axis=0)
            selected_index = jnp.where(is_selected, index, box_count)
            remaining = jnp.minimum(state.remaining, self._decay(scores, iou[None])[0])
            remaining = remaining.at[selected_index].set(-jnp.inf, mode="drop")
            return _State(
                remaining,
                find_block(remaining),
                state.selected.at[selected_index].set(block_scores, mode="drop"),
                state.selected_count + is_selected.sum(dtype=jnp.int32),
            )

        return run_while_loop(
            "soft_nms",
            lambda state: (state.selected_count < count) & (state.block[0][0] > -jnp.inf),
            run_round,
            _State(scores, find_block(scores), jnp.full_like(scores, -jnp.inf), jnp.int32(0)),
        ).selected[: len(proposals.scores)]

    def _decay(self, scores: Float[Array, "n"], iou: Float[Array, "k n"]) -> Float[Array, "k n"]:
        """Returns each score after the selection of a box with each `iou`."""
        excess = jnp.maximum(iou - self.penalty_start_iou, 0) / (1 - self.penalty_start_iou)
        decayed = scores[None] - self.penalty * excess * excess
        return jnp.where(iou > self.iou_threshold, -jnp.inf, decayed)


class _State(NamedTuple):
    remaining: Float[Array, "n"]  # current scores; -inf once selected or removed
    block: tuple[Float[Array, "k"], Int[Array, "k"]]  # the best of them, and their indices
    selected: Float[Array, "n"]  # final scores; -inf unless selected
    selected_count: Int[Array, ""]


def _resolve_block(
    scores: Float[Array, "k"], index: Int[Array, "k"], decayed: Float[Array, "k k"]
) -> tuple[Float[Array, "k"], Bool[Array, "k"]]:
    """Returns the final scores in a block, and which boxes precede all those outside it.

    `decayed[j, i]` is the score of box i once box j is selected. A score is final if no box ahead
    of it would lower it. Every iteration applies the decays of all final boxes in parallel.
    """

    def precedes(a: Array, a_index: Array, b: Array, b_index: Array) -> Array:
        return (a > b) | ((a == b) & (a_index < b_index))

    def is_ahead(current: Array) -> Array:
        """The block's last box started ahead of every box outside it."""
        return ~precedes(scores[-1], index[-1], current, index) & (current > -jnp.inf)

    def apply_decays(state: tuple[Array, Array]) -> tuple[Array, Array]:
        current = state[0]
        lowers = precedes(current[:, None], index[:, None], current[None], index[None])
        lowers &= decayed < current[None]
        is_final = ~lowers.any(axis=0)
        updated = jnp.where(lowers & is_final[:, None], decayed, current[None]).min(axis=0)
        return updated, (is_ahead(updated) & ~is_final).any()

    state = scores, jnp.bool_(True)
    final = run_while_loop("soft_nms_block", lambda state: state[1], apply_decays, state)[0]
    return final, is_ahead(final)
