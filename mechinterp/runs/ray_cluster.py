"""Running studies on Ray: each is cut into one shard a worker, and a lost worker's shard runs again."""

import math
import os
import site
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from mechinterp.backbones import needs
from mechinterp.errors import UserError
from mechinterp.process import collect_garbage_less
from mechinterp.runs.pipeline import finish, start
from mechinterp.runs.settings import Study
from mechinterp.runs.shards import Shard
from mechinterp.switch import fast_paths_are_on

_RETRIES = 3


def _work(study: Study, out: Path, shard: Shard, home: str | None) -> UserError | None:
    collect_garbage_less()
    if home:
        os.environ["HOME"] = home
    try:
        finish(start(study, out, shard))
    except (UserError, OSError) as error:  # raised, it would reach the user inside Ray's traceback
        return UserError(str(error))
    return None


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def _local_cluster() -> Iterator[None]:
    """On loopback, and silent to the outside.

    Unless its home folder holds a cluster config, Ray asks three clouds' metadata servers where it
    runs, even with usage statistics off. So it gets a home of its own.
    """
    with TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        with _environment(HOME=home, PYTHONUSERBASE=site.getuserbase(), **quiet):
            import ray

            ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="error")
        try:
            yield
        finally:
            ray.shutdown()


def _places(workers: int | None, on_gpus: bool) -> tuple[int, int]:
    """How many workers there are, and the cores of each."""
    import ray

    available = int(ray.cluster_resources().get("GPU" if on_gpus else "CPU", 0))
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [node for node in nodes if node.get("CPU") and (node.get("GPU") or not on_gpus)]
    count = (available if on_gpus else len(nodes)) if workers is None else workers
    if not 1 <= count <= available:
        raise UserError(
            f"Cannot start {count} workers: the cluster has {available} {'GPUs' if on_gpus else 'cores'}."
        )
    sharing = (node["GPU"] if on_gpus else math.ceil(count / len(nodes)) for node in nodes)
    return count, max(1, min(int(node["CPU"] // others) for node, others in zip(nodes, sharing, strict=True)))


def _spread(studies: Sequence[tuple[Study, Path]], workers: int | None, home: str | None) -> None:
    import ray

    on_gpus = "GPU" in ray.cluster_resources() and all(study.device != "cpu" for study, _ in studies)
    count, cores = _places(workers, on_gpus)
    # One call a process, so that each model leaves its GPU before the next arrives.
    task = ray.remote(num_cpus=cores, num_gpus=int(on_gpus), max_retries=_RETRIES, max_calls=1)(_work)
    pending = [
        task.remote(
            study if fast_paths_are_on() else study.updated(fast_paths=False),
            out.resolve(),
            Shard(i, count),
            home,
        )
        for study, out in studies
        for i in range(count)
    ]
    errors = []
    for shard in pending:  # one study's fault does not stop the others
        try:
            errors.append(ray.get(shard))
        except ray.exceptions.RayError as error:
            cause = str(getattr(error, "cause", None) or error).strip().splitlines()[0]
            errors.append(UserError(f"A shard failed ({cause}). Finished work is kept; run again to resume."))
    if first := next(filter(None, errors), None):
        raise first


def run_on_ray(studies: Sequence[tuple[Study, Path]], workers: int | None = None) -> None:
    """On the cluster that this process has joined, or that RAY_ADDRESS names, or else on this machine.

    A worker is one GPU, or an equal share of the cores. Every machine must see the folders.
    """
    needs.require("The Ray executor", [needs.extra("ray", "ray")])
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        _spread(studies, workers, None)
    elif address := os.environ.get("RAY_ADDRESS"):
        import ray

        with ray.init(address, logging_level="error"):
            _spread(studies, workers, None)
    else:
        with _local_cluster():
            _spread(studies, workers, str(Path.home()))
