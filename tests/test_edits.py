import copy

import numpy as np
import pytest
import torch

import mechinterp as mi
from mechinterp.engine.hooks import SilentHookError
from tests.test_generate import stepwise_logits


def push(states, sites):
    return states + 20 * torch.sin(torch.arange(states.shape[1]) + sites.frames[:, None])


def hook_counts(model):
    return [len(block._forward_hooks) for block in model.blocks]


def test_an_edit_fires_at_exactly_its_frames_in_both_passes(llama, tmp_path):
    fired = []

    def note(states, sites):
        fired.extend(zip(sites.takes.tolist(), sites.frames.tolist(), strict=True))
        return states

    edits = [mi.Edit(1, range(0, 5), note)]
    takes = mi.generate(llama, ["a", "longer text", "mid"], max_frames=[9, 3, 5], edits=edits)
    expected = [(i, t) for i, frames in enumerate([5, 3, 5]) for t in range(frames)]
    assert sorted(fired) == expected
    assert [take.edit_cut_short for take in takes] == [False, True, False]
    fired.clear()
    mi.record(llama, takes, tmp_path / "s.h5", edits=edits)
    assert sorted(fired) == expected


def test_an_edit_moves_logits_from_its_first_frame_and_alike_in_both_passes(llama, monkeypatch):
    edits = [mi.Edit(1, range(4, 7), push)]
    take, stepwise = stepwise_logits(llama, monkeypatch, "abc", max_frames=12, edits=edits)
    edited = mi.logits(llama, take, edits)
    torch.testing.assert_close(stepwise, edited, atol=1e-4, rtol=1e-4)
    moved = (edited - mi.logits(llama, take)).abs().amax(1)
    assert not moved[:4].any()
    assert (moved[4:7] > 0.1).all()


def test_rows_that_stop_before_the_window_return_whole_and_flagged(demo):
    (plain,) = mi.generate(demo, "very big.")
    (edited,) = mi.generate(demo, "very big.", edits=[mi.Edit(0, range(500, 510), push)])
    assert np.array_equal(plain.frames, edited.frames)
    assert edited.edit_cut_short


def test_a_hook_that_never_fires_raises(llama, tmp_path):
    detached = copy.copy(llama)
    detached.blocks = copy.deepcopy(llama.blocks)
    with pytest.raises(SilentHookError):
        mi.generate(detached, "abc", max_frames=3, edits=[mi.Edit(1, range(2), push)])
    for options in {"layers": [1]}, {"layers": [], "attention_layers": [1]}:
        with pytest.raises(SilentHookError):
            mi.record(detached, mi.Take("t", "abc", [1, 2]), tmp_path / "s.h5", **options)


def test_a_failing_capture_inside_an_edit_removes_only_its_own_hooks(llama, tmp_path):
    before, inside = hook_counts(llama), []

    def capture_and_fail(states, sites):
        if not inside:
            inside.append(hook_counts(llama))
            with pytest.raises(ZeroDivisionError):
                mi.record(
                    llama,
                    mi.Take("t", "x", [1, 2]),
                    tmp_path / "s.h5",
                    edits=[mi.Edit(0, range(2), lambda *_: 1 / 0)],
                )
            inside.append(hook_counts(llama))
        return states

    mi.generate(llama, "abc", max_frames=3, edits=[mi.Edit(1, range(2), capture_and_fail)])
    assert inside[0] == inside[1] != before
    assert hook_counts(llama) == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (mi.Edit(9, range(2), push), "out of range"),
        (mi.Edit(0, range(0), push), "run of frames"),
        (mi.Edit(0, range(2), lambda states, sites: states[:, :3]), "shape"),
    ],
)
def test_a_bad_edit_is_named(llama, edit, message):
    with pytest.raises(mi.UserError, match=message):
        mi.generate(llama, "abc", max_frames=3, edits=[edit])
