"""A controller steers its own row, on every way of holding a batch, and no other row notices."""

from dataclasses import replace

import numpy as np
import pytest

import mechinterp as mi
from mechinterp.engine.control import opening_with
from mechinterp.engine.decode import Job
from mechinterp.engine.scheduling import generate_batches

BUDGET, FILLER = 40, [7]
JOBS = [Job(str(seed), "very big.", seed, BUDGET) for seed in range(5)]


def never_stop(made, drawn):
    return FILLER if drawn is None else drawn


def stop_after_three(made, drawn):
    return drawn if len(made) < 3 else None


def takes_of(model, jobs, **options):
    batches = generate_batches(model, jobs, model.sampling, **options)
    takes = {place: take for batch in batches for place, take in batch.items()}
    return [(takes[i].frames.tolist(), takes[i].hit_cap) for i in range(len(jobs))]


@pytest.mark.parametrize(
    ("fast", "options"),
    [
        (True, {}),
        (True, {"batch_size": 2}),
        (True, {"keep_shape": True}),
        (True, {"plain": True}),
        (False, {}),
    ],
)
def test_controllers_forbid_the_stop_force_frames_and_stop_early(demo, fast, options):
    controllers = None, never_stop, opening_with(np.array([5, 6, 7])), stop_after_three, None
    jobs = [replace(job, controller=x) for job, x in zip(JOBS, controllers, strict=True)]
    free = takes_of(demo, JOBS)
    with mi.fast_paths(fast):
        steered = takes_of(demo, jobs, **options)
    assert not any(hit_cap for _, hit_cap in free)
    (endless, hit_cap), own = steered[1], free[1][0]
    assert (endless[: len(own) + 1], len(endless), hit_cap) == (own + FILLER, BUDGET, True)
    assert steered[2][0][:3] == [5, 6, 7] != free[2][0][:3]
    assert steered[3] == (free[3][0][:3], False)
    assert (steered[0], steered[4]) == (free[0], free[4])
    assert steered == [takes_of(demo, [job])[0] for job in jobs]


def test_the_model_reads_the_forced_frames(llama):
    job = Job("t", "abc", 0, 8, opening_with(np.array([5, 6, 7])))
    ((take,),) = (x.values() for x in generate_batches(llama, [job], mi.Sampling(temperature=0)))
    assert take.frames.tolist() == [5, 6, 7, *mi.logits(llama, take).argmax(1)[3:].tolist()]
