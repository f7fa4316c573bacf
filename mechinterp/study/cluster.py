"""Running studies on Ray: each is cut into one shard a worker, and a lost worker's shard runs again."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mechinterp.backbones import needs
from mechinterp.errors import UserError
from mechinterp.study.settings import Study
from mechinterp.study.shards import Shard

_RETRIES = 3


def _work(study: Study, out: Path, shard: Shard) -> UserError | None:
    from mechinterp.study.pipeline import work
    from mechinterp.study.preparing import open_run

    try:
        work(open_run(study, out, shard))
    except (UserError, OSError) as error:  # raised, it would reach the user inside Ray's traceback
        return UserError(str(error))
    return None


def _connect(ray: Any) -> None:
    """To the cluster that RAY_ADDRESS names, or else to a new one on this machine's loopback."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address := os.environ.get("RAY_ADDRESS"):
        ray.init(address, logging_level="error")
    else:
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="error")


def run_on_ray(studies: Sequence[tuple[Study, Path]], workers: int | None = None) -> None:
    """A worker is one GPU, or an equal share of the cores. The folders must be on a shared disk."""
    needs.require("The Ray executor", [needs.extra("ray", "ray")])
    import ray

    ours = not ray.is_initialized()
    if ours:
        _connect(ray)
    try:
        resources = ray.cluster_resources()
        on_gpus = resources.get("GPU", 0) > 0 and all(study.device != "cpu" for study, _ in studies)
        available = int(resources.get("GPU" if on_gpus else "CPU", 0))
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]
        count = workers or (available if on_gpus else len(nodes))
        if not 1 <= count <= available:
            raise UserError(
                f"Cannot start {count} workers: the cluster has {available} {'GPUs' if on_gpus else 'cores'}."
            )
        cores = max(
            1,
            min(
                int(node["CPU"] // (node.get("GPU", 1) if on_gpus else -(-count // len(nodes))))
                for node in nodes
            ),
        )
        # One call a process, so that each model leaves the GPU before the next arrives.
        task = ray.remote(num_cpus=cores, num_gpus=int(on_gpus), max_retries=_RETRIES, max_calls=1)(_work)
        pending = [
            task.remote(study, out.resolve(), Shard(i, count)) for study, out in studies for i in range(count)
        ]
        errors = []
        for shard in pending:
            try:
                errors.append(ray.get(shard))
            except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
                errors.append(
                    UserError(
                        f"A worker died {_RETRIES + 1} times. Its finished work is kept; run again to resume."
                    )
                )
        if error := next(filter(None, errors), None):
            raise error
    finally:
        if ours:
            ray.shutdown()
