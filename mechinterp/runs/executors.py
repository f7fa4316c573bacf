"""Several studies: one after another, or on Ray."""

import gc
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mechinterp.errors import UserError, unknown
from mechinterp.runs import pipeline
from mechinterp.runs.run import Run
from mechinterp.runs.shards import Shard


def execute(
    studies: list[pipeline.Source], out: str | Path | None, executor: str, workers: int | None,
    shard: str | None, settings: dict[str, Any],
) -> Iterator[tuple[Run, bool]]:  # fmt: skip
    """Each run, and whether its results were written. A shard may leave that to another."""
    if executor not in ("local", "ray"):
        raise unknown("executor", executor, ["local", "ray"])
    if shard and executor == "ray":
        raise UserError("Ray makes its own shards. Remove --shard, or --executor.")
    if workers is not None and executor != "ray":
        raise UserError("--workers needs --executor ray.")
    if len(studies) == 1 and executor == "local":
        finished = pipeline.finish(work := pipeline.workspace(studies[0], out, shard, **settings))
        yield work.reader(), finished
        return
    planned = [pipeline.resolved(study, out if len(studies) == 1 else None, settings) for study in studies]
    if out and len(studies) > 1:
        planned = [(study, Path(out) / folder.name) for study, folder in planned]
    if len({folder.resolve() for _, folder in planned}) < len(planned):
        raise UserError("Two of these studies would share a folder. Give their files different names.")
    part = None if shard is None else Shard.parse(shard)
    if executor == "ray":
        from mechinterp.runs.ray_cluster import run_on_ray

        run_on_ray(planned, workers)
    for study, folder in planned:
        finished = executor == "ray" or pipeline.finish(pipeline.start(study, folder, part))
        gc.collect()  # its model, before the next one loads
        yield Run(folder), finished


def run_many(
    studies: Iterable[pipeline.Source], out: str | Path | None = None, executor: str = "local",
    workers: int | None = None, shard: str | None = None, **settings: Any,
) -> list[Run]:  # fmt: skip
    """Several studies, one after another or on Ray. Each of several gets its own folder inside `out`."""
    return [run for run, _ in execute(list(studies), out, executor, workers, shard, settings)]
