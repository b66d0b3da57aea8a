"""The host's choices that depend on the platform. `ops.platform` has those of the array code."""

from typing import NamedTuple

from proposal_jax.ops.platform import is_cpu


class BatchingPolicy(NamedTuple):
    """How images are grouped and padded.

    Attributes:
        device_batch_size: the images that one device processes together.
        uses_square_buckets: whether to pad to two square shapes, instead of five of any aspect.
        vectorizes_training: whether a training step is one sharded batch, instead of one image in
            each thread.
    """

    device_batch_size: int
    uses_square_buckets: bool
    vectorizes_training: bool


# A CPU is fastest with one image on each core, and its time follows the padded area.
_CPU_POLICY = BatchingPolicy(
    device_batch_size=1, uses_square_buckets=False, vectorizes_training=False
)
# An accelerator compiles for up to a minute per shape, and its batches mix both orientations.
_ACCELERATOR_POLICY = BatchingPolicy(
    device_batch_size=32, uses_square_buckets=True, vectorizes_training=True
)


def get_batching_policy() -> BatchingPolicy:
    """Returns the policy for the platform that programs run on."""
    return _CPU_POLICY if is_cpu() else _ACCELERATOR_POLICY
