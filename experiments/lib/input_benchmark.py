"""Runs a case of `input_cases.py` on several checkouts, for `benchmark_inputs.py`."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from lib import SCRIPTS_DIRECTORY
from proposal_jax.utils.markdown import Row


def compare_checkouts(
    case: str, checkouts: Mapping[str, Path], data_dir: str, limit: int, round_count: int
) -> list[Row]:
    """Returns each measurement's minimum over the rounds, with one column per checkout."""
    rounds = [
        {name: _run_case(case, checkout, data_dir, limit) for name, checkout in checkouts.items()}
        for _ in range(round_count)
    ]
    return [
        {case: measurement}
        | {name: min(results[name][measurement] for results in rounds) for name in checkouts}
        for measurement in next(iter(rounds[0].values()))
    ]


def _run_case(case: str, checkout: Path, data_dir: str, limit: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments = case, data_dir, str(limit), temporary_directory
        output = subprocess.check_output(
            [sys.executable, SCRIPTS_DIRECTORY / "input_cases.py", *arguments],
            env=os.environ | {"PYTHONPATH": str(checkout)},
        )
    return json.loads(output)
