"""Slots, refilling, graph replay and running out of memory, each against the plain way."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import mechinterp as mi
from mechinterp import recording
from mechinterp.accel import graphs
from mechinterp.accel.slots import SlotContext
from mechinterp.analysis.rank import effective_ranks
from mechinterp.engine import decode, scheduling, teacher
from mechinterp.engine.contexts import PaddedContext
from mechinterp.judge import ctc, pool
from tests import released, tiny
from tests.conftest import DEVICES
from tests.test_generate import before_each_step

TEXTS = [f"{'a longer text ' * (i % 3)}{i}" for i in range(11)]
BUDGETS = [3, 30, 5, 2, 17, 4, 9, 1, 25, 6, 8]
OPTIONS = {"max_frames": BUDGETS, "temperature": 1.0, "repetition_penalty": 1.3, "repetition_aware": 0.1}


class Tracer:
    """Stands in for CUDA's recorder. Like it, a trace fixes Python's values and the tensors' addresses,
    skips hooks, and fails on anything that reads a tensor's contents."""

    replays = 0

    def record(self, step):
        step()
        traced = make_fx(lambda: step())()

        def replay():
            Tracer.replays += 1
            return traced()

        return replay


def frames_of(takes):
    return [take.frames.tolist() for take in takes]


def plainly(model, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr(decode, "fastest_context", lambda model, *_: PaddedContext(model))
        return frames_of(mi.generate(model, TEXTS, **OPTIONS | options))


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def graphed(monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(graphs, "recorder_for", lambda device: Tracer())
    monkeypatch.setattr(graphs, "_LENGTH_STEP", 32)


@pytest.mark.filterwarnings("error:.*will run slower")
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "granite"])
def test_waiting_items_take_the_places_of_finished_ones(checkpoints, kind, device, monkeypatch):
    model, sizes = mi.load(checkpoints[kind], device, "float32"), []
    before_each_step(model, monkeypatch, sizes.append)
    plain = plainly(model, monkeypatch, batch_size=4)
    plain_steps = len(sizes)
    assert frames_of(mi.generate(model, TEXTS, **OPTIONS, batch_size=4)) == plain
    assert max(sizes) == 4
    assert len(sizes) - plain_steps < 0.8 * plain_steps


@pytest.mark.filterwarnings("error:.*will run slower")
def test_replayed_steps_equal_plain_ones_and_edits_still_fire(checkpoints, device, graphed, monkeypatch):
    model, fired, before = mi.load(checkpoints["llama"], device, "float32"), [], Tracer.replays

    def noting(states, sites):
        fired.extend(zip(sites.takes.tolist(), sites.frames.tolist(), strict=True))
        return -states

    edits = [mi.Edit(1, range(4, 6), noting)]
    takes = mi.generate(model, TEXTS, **OPTIONS, edits=edits, batch_size=5)
    assert sorted(fired) == [
        (i, t) for i, take in enumerate(takes) for t in (4, 5) if t < len(take.frames) + (not take.hit_cap)
    ]
    assert frames_of(takes) == plainly(model, monkeypatch, edits=edits) != plainly(model, monkeypatch)
    assert device == "cuda" or Tracer.replays > before + 15


def test_a_users_own_hook_is_never_passed_by(checkpoints, device, graphed):
    model, calls = mi.load(checkpoints["llama"], device, "float32"), []
    model.stop_ids = model.stop_ids[:0]
    mi.generate(model, "abc", max_frames=2)
    with model.blocks[1].register_forward_hook(lambda *_: calls.append(1)):
        mi.generate(model, "abc", max_frames=9)
    assert len(calls) == 9


def test_a_fast_path_that_disagrees_is_not_used(checkpoints, monkeypatch):
    model, step = mi.load(checkpoints["llama"], "cpu"), SlotContext.step
    monkeypatch.setattr(SlotContext, "step", lambda *arguments: 1.01 * step(*arguments))
    with pytest.warns(UserWarning, match="without the fast cache: it differs by 1.0%"):
        takes = mi.generate(model, TEXTS, **OPTIONS)
    assert frames_of(takes) == plainly(model, monkeypatch)


def test_row_buckets_waste_at_most_a_third():
    rows = np.arange(1, 600)
    buckets = np.array([graphs.row_bucket(int(n)) for n in rows])
    assert ((rows <= buckets) & (buckets < 1.5 * rows)).all()
    assert len(set(buckets)) == 19


@pytest.mark.parametrize("room", [3, 0])
def test_running_out_of_memory_shrinks_the_batch_and_goes_on(llama, monkeypatch, room):
    expected, steps = plainly(llama, monkeypatch), []

    def allocate(rows):
        steps.append(rows)
        if len(steps) > 2 and rows > room:  # once some takes are finished
            raise torch.OutOfMemoryError

    before_each_step(llama, monkeypatch, allocate)
    if room:
        assert frames_of(mi.generate(llama, TEXTS, **OPTIONS)) == expected
    else:
        with pytest.raises(mi.UserError, match="ran out of memory"):
            mi.generate(llama, TEXTS, **OPTIONS)


@pytest.mark.parametrize("family", ["qwen3-tts", "csm"])
def test_a_self_patch_under_replay_is_exact_in_bfloat16(families, family, device, graphed):
    model = mi.load(families[family], device, "bfloat16")
    jobs, same = (
        [decode.Job("t", "abc", 0, 7)] * 3,
        mi.Edit(1, range(2, 4), lambda states, _: states, take=1),
    )
    (takes,) = scheduling.generate_batches(model, jobs, model.sampling, [same], keep_shape=True)
    assert frames_of(takes.values()) == [takes[0].frames.tolist()] * 3


@pytest.mark.filterwarnings("error:.*will run slower")
@pytest.mark.parametrize("family", ["qwen3-tts", "csm"])
def test_replayed_codebooks_equal_plain_ones(families, family, device, graphed, monkeypatch):
    model, sizes, run = mi.load(families[family], device, "float32"), [], graphs.RowGraphs.run
    monkeypatch.setattr(graphs.RowGraphs, "run", lambda *given: sizes.append(len(given[-1])) or run(*given))
    jobs = [decode.Job("t", "abc", seed, budget) for seed, budget in enumerate((2, 6, 6, 6, 6, 6, 4))]
    replayed, plain = (
        next(scheduling.generate_batches(model, jobs, model.sampling, plain=x)) for x in (False, True)
    )
    assert frames_of(replayed[i] for i in range(7)) == frames_of(plain[i] for i in range(7))
    assert len(sizes) == 6 and len(set(sizes)) > 1


def test_a_replay_that_differs_is_not_used():
    class Stale:
        def record(self, step):
            return lambda: torch.zeros(1)

    rows = graphs.RowGraphs(Stale())
    with pytest.warns(UserWarning, match="later codebooks: it differs"):
        assert [rows.run(0, torch.neg, torch.tensor([x])).item() for x in (1.0, 2.0)] == [-1, -2]


def test_a_row_of_nan_ends_alone_and_spoils_no_later_row(llama, monkeypatch):
    expected, spoil = (
        plainly(llama, monkeypatch),
        mi.Edit(0, range(9, 10), lambda states, _: states * torch.nan, take=8),
    )
    jobs = [decode.Job("t", text, 0, budget) for text, budget in zip(TEXTS, BUDGETS, strict=True)]
    sampling = llama.sampling.updated(**{key: value for key, value in OPTIONS.items() if key != "max_frames"})
    takes = {
        i: take
        for batch in scheduling.generate_batches(llama, jobs, sampling, [spoil], 4)
        for i, take in batch.items()
    }
    assert [i for i, take in takes.items() if take.not_finite] == [8]
    assert frames_of(takes[i] for i in range(11)) == [*expected[:8], [], *expected[9:]]


def test_takes_that_are_finished_are_handed_over_before_an_error(llama):
    def fail(states, sites):
        raise KeyboardInterrupt

    jobs = [decode.Job("t", "abc", 0, budget) for budget in (1, 2, 30)]
    batches = scheduling.generate_batches(llama, jobs, mi.Sampling(), [mi.Edit(0, range(3, 4), fail)])
    assert sorted(next(batches)) == [0, 1]
    with pytest.raises(KeyboardInterrupt):
        next(batches)


def test_a_capture_shrinks_its_batch_and_overlaps_its_writes(checkpoints, device, tmp_path, monkeypatch):
    model = mi.load(checkpoints["llama"], device, "float32")
    takes = mi.generate(model, TEXTS, max_frames=6)
    monkeypatch.setitem(recording.IN_FLIGHT, "cpu", 2)

    def allocate(model, batch, *rest, run=teacher._pass, **named):
        if len(batch) > 3:
            raise torch.OutOfMemoryError
        return run(model, batch, *rest, **named)

    monkeypatch.setattr(teacher, "_pass", allocate)
    mi.record(model, takes, tmp_path / "s.h5", [2], [0])
    with mi.open_states(tmp_path / "s.h5") as states:
        for take in takes:
            (alone,) = mi.activations(model, take, ["blocks.2.hook_out"]).values()
            np.testing.assert_allclose(states[take.id].hidden[0], alone.cpu(), atol=1e-3)


@pytest.mark.parametrize("norm", ["layer", "group"])
def test_the_judge_hears_the_same_in_a_batch(norm, device, tmp_path, monkeypatch):
    monkeypatch.setattr(ctc, "speed_up", lambda model: None)  # as on a GPU
    judge = ctc.CtcRecogniser(str(tiny.save_judge(tmp_path, feat_extract_norm=norm)), device)
    clips, sizes = [released.voice(16_000, seconds) for seconds in (0.4, 20, 3, 1.1, 7) * 3], []
    alone = [judge.posteriors(clip) for clip in clips]
    judge.model.register_forward_hook(lambda _, __, output: sizes.append(len(output.logits)))
    with pool.in_batches(judge) as each:
        for ours, theirs in zip(each(judge.posteriors, clips), alone, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=5e-3)
    assert (max(sizes) > 1) == (norm == "layer")


def test_gram_matrices_on_a_device_give_the_same_ranks(device):
    hidden = np.random.default_rng(0).normal(size=(3, 20, 50)).astype(np.float32)
    hidden[1] = 7
    np.testing.assert_allclose(effective_ranks(hidden, device), effective_ranks(hidden), rtol=1e-9)
