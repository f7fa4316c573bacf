"""A controller steers its own row, on every way of holding a batch, and no other row notices."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

import mechinterp as mi
from mechinterp.engine.control import opening_with
from mechinterp.engine.decode import Job
from mechinterp.engine.noise import gumbel
from mechinterp.engine.scheduling import generate_batches
from mechinterp.sampling import noise_key
from tests.conftest import DEVICES
from tests.every_family import Rewinder, assert_rewinds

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


TEXTS = ["abc", "a much longer text", "middling"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
def test_a_rewind_is_the_same_on_every_path(checkpoints, kind, device):
    model, sampling = mi.load(checkpoints[kind], device, "float32"), mi.Sampling(repetition_aware=0.1)
    keys = [mi.Edit("blocks.0.attn.hook_k", mi.ALL_FRAMES, lambda states, sites: states)]  # a padded batch
    found = [assert_rewinds(model, TEXTS, sampling=sampling)]
    how = {"max_frames": [14, 7, 14], "sampling": sampling, "controller": Rewinder(model)}
    found += [mi.generate(model, TEXTS, **how, **x) for x in ({"batch_size": 2}, {"edits": keys})]
    with mi.fast_paths(False):
        found.append(assert_rewinds(model, TEXTS, sampling=sampling))
    for takes in found[1:]:
        for ours, first in zip(takes, found[0], strict=True):
            assert ours.frames.tolist() == first.frames[: len(ours.frames)].tolist()


def test_a_penalty_covers_what_the_model_remembers_and_noise_never_repeats(llama):
    rewinder = Rewinder(llama)
    sampling = mi.Sampling(repetition_penalty=50, top_k=299, temperature=0.3)
    (take,) = mi.generate(llama, "abc", max_frames=30, sampling=sampling, controller=rewinder)
    key, ids = torch.tensor([noise_key("abc", 0)]), torch.arange(300)[None]
    for step, (remembered, _, logits) in enumerate(rewinder.seen["abc"]):
        used = torch.tensor([[*llama.prompt("abc").ids, *(x for (x,) in remembered)]])
        scores = RepetitionPenaltyLogitsProcessor(50.0)(
            used, logits.index_fill(0, llama.stop_ids, -torch.inf)[None]
        )
        assert take.frames[step] == (scores / 0.3 + gumbel(key, step, 0, ids)).argmax()


def test_rewinds_let_a_take_outlast_the_models_positions(checkpoints):
    def forgetful(made, drawn):
        return mi.Rewind(drawn or [7], range(2)) if len(made) % 2 and len(made) > 1 else drawn or [7]

    model, text = mi.load(checkpoints["gpt2"]), "x" * 250
    assert len(mi.generate(model, text, max_frames=30)[0].frames) <= 7
    assert len(mi.generate(model, text, max_frames=30, controller=forgetful)[0].frames) == 30


class Watching(mi.Controller):
    heads = ((0, 9),)


@pytest.mark.parametrize(
    ("controller", "message"),
    [
        (lambda made, drawn: [300], "from 0 to 299"),
        (lambda made, drawn: mi.Rewind([7], range(1)), "some but not all"),
        (Watching(), r"to \(2, 3\), not \(0, 9\)"),
        (mi.Controller, "an instance"),
    ],
)
def test_a_controllers_mistake_is_named(llama, controller, message):
    with pytest.raises(mi.UserError, match=message):
        mi.generate(llama, "abc", max_frames=3, controller=controller)
