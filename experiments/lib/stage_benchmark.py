"""Times each stage of several methods against its roofline bound, for `benchmark_stages.py`."""

from collections.abc import Sequence

import jax

from lib import outputs, roofline, timing
from proposal_jax.data.images import read_image
from proposal_jax.inference.runner import pad_views
from proposal_jax.inference.tiling import read_views
from proposal_jax.registry import load
from proposal_jax.utils.markdown import format_markdown_table


def run_stage_benchmark(methods: Sequence[str], image_path: str, trunk_dir: str | None) -> str:
    """Returns the device's peak rates, and a table with one row per stage of each method."""
    image = read_image(image_path)
    peak = roofline.measure_peak()
    rows = []
    for method in methods:
        model = load(method, trunk_dir=trunk_dir)
        (padded_image,), (size,), _ = pad_views(model, read_views(model, image)[:1], 1)
        stage_rows = roofline.profile_stages(model, peak, *jax.device_put((padded_image, size)))
        rows += [{"method": method, **row} for row in stage_rows]
    decode_ms = 1000 * timing.measure_warm_seconds(read_image, image_path)
    summary = (
        f"{timing.describe_hardware()}. Peak: {peak.operations / 1e9:.0f} GFLOP/s and "
        f"{peak.bytes / 1e9:.0f} GB/s. Decoding the image takes {decode_ms:.1f} ms."
    )
    return outputs.join_paragraphs(summary, format_markdown_table(rows))
