"""Reuses an experiment's trained model only while its training record matches the experiment."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lib import outputs
from lib.fingerprints import fingerprint_code
from lib.run_config import REMEDY, validate_same_config
from proposal_jax.checkpoints.io import METADATA_FILE
from proposal_jax.errors import InputError
from proposal_jax.training import loop
from proposal_jax.utils import files

_RECORD_KIND = outputs.define_json_kind("a training record", ["training_inputs", "model_checksum"])


def ensure_trained(
    directory: Path, inputs: Mapping[str, Any], overwrite: bool, train: Callable[[], object]
) -> None:
    """Calls `train`, which saves to `directory`, unless this code trained on `inputs` there.

    Raises:
        InputError: if the model or its checkpoints have other inputs, and `overwrite` is not set.
    """
    record_path = directory.with_name(f"{directory.name}.training.json")
    metadata_path = directory / METADATA_FILE  # includes the arrays' checksums
    checkpoint_directory = Path(f"{directory.resolve()}.checkpoints")
    inputs = {**inputs, "code": fingerprint_code()}

    files.validate_output_path(record_path, _RECORD_KIND, overwrite=True)
    record = json.loads(record_path.read_bytes()) if record_path.exists() else None
    if not overwrite and (metadata_path.exists() or checkpoint_directory.exists()):
        if not record:
            raise InputError(f"{directory}: has no training record {record_path.name}; {REMEDY}")
        validate_same_config(directory, record["training_inputs"], inputs)
        if metadata_path.exists():
            if record["model_checksum"] != files.compute_path_checksum(metadata_path):
                raise InputError(f"{directory}: is not the model in {record_path.name}; {REMEDY}")
            return
    is_resumable = record and not files.describe_difference(record["training_inputs"], inputs)
    if not is_resumable and checkpoint_directory.is_dir():
        loop.delete_checkpoints(checkpoint_directory)

    # The first record lets an interrupted run resume from its checkpoints.
    outputs.write_json(record_path, {"training_inputs": inputs, "model_checksum": None})
    train()
    checksum = files.compute_path_checksum(metadata_path)
    outputs.write_json(record_path, {"training_inputs": inputs, "model_checksum": checksum})
