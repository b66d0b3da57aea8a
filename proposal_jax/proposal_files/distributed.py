"""Runs one job on several hosts with a shared file system, through `jax.distributed`."""

import contextlib
import ipaddress
from pathlib import Path
from typing import Any

import jax

from proposal_jax.errors import InputError, format_error
from proposal_jax.proposal_files.convert import convert_proposals
from proposal_jax.proposal_files.generate import generate_proposals
from proposal_jax.proposal_files.job import Job, Shard
from proposal_jax.proposal_files.journal import Journal
from proposal_jax.proposal_files.records import ImageProblem
from proposal_jax.utils.progress import Progress, no_progress

_SHUTDOWN_TIMEOUT_SECONDS = 30 * 24 * 3600  # covers the slowest host


def initialize_distributed(coordinator: str | None, shard: Shard | None) -> Shard:
    """Connects to the other hosts, and returns this host's shard. Call it before any other JAX.

    If `coordinator` and `shard` are None, JAX detects them from the cluster's environment.
    """
    options: dict[str, Any] = {}
    if (coordinator is None) != (shard is None):
        raise InputError(
            "pass coordinator, shard and shards together, or none on a cluster that JAX detects"
        )
    if coordinator and shard:
        options = {
            "coordinator_address": coordinator,
            "process_id": shard.rank,
            "num_processes": shard.total,
            "cluster_detection_method": "deactivate",
            "coordinator_bind_address": coordinator if _is_loopback(coordinator) else None,
        }
    # The preemption service would catch SIGTERM, and leave the job running.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**options, shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_SECONDS)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"cannot connect to the other hosts: {format_error(error)}") from error
    return Shard(jax.process_index(), jax.process_count())


def _is_loopback(address: str) -> bool:
    """Returns whether to bind to `address` alone. By default JAX listens on every interface."""
    host = address.rpartition(":")[0].strip("[]")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def generate_distributed(
    job: Job,
    output: Path,
    format: str,
    shard: Shard,
    *,
    overwrite: bool = False,
    batch_size: int | None = None,
    progress: Progress = no_progress,
) -> list[ImageProblem]:
    """Writes this host's shard. Host 0 then merges all shards, and returns all their problems."""
    problems = generate_proposals(
        job,
        output,
        format,
        shard=shard,
        overwrite=overwrite,
        keep_journal=True,
        batch_size=batch_size,
        progress=progress,
    )
    jax.distributed.shutdown()  # a barrier across all hosts
    if shard.rank:
        return problems
    shard_paths = [Shard(rank, shard.total).get_path(output) for rank in range(shard.total)]
    problems = convert_proposals(
        shard_paths,
        output,
        format,
        overwrite,
        progress,
        keep_journal=True,
        masks=job.get_mask_export(),
    )
    if not any(problem.is_unreadable for problem in problems):  # otherwise the same commands resume
        for shard_path in shard_paths:
            shard_path.unlink()
            Journal.get_path(shard_path).unlink(missing_ok=True)
        with Journal(output) as journal:
            journal.unregister_outputs()
    return problems
