"""The self-check that all fast paths share, and that each one falls back when it fails."""

import warnings
from weakref import WeakKeyDictionary

import numpy as np
import pytest
import torch

import mechinterp as mi
from mechinterp.accel import agreement, attention, cache, depth, linear, wav2vec2
from mechinterp.engine.teacher import teacher_force
from mechinterp.judge import ctc
from tests import released

ONES = torch.ones(3)
with_onednn = pytest.mark.skipif(not linear.onednn_applies(ONES), reason="oneDNN needs x86")


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch):
    monkeypatch.setattr(agreement, "_verdicts", WeakKeyDictionary())


def check(fast, plain=ONES):
    return agreement.agrees(check, "this path", fast, lambda: plain, 1e-3)


@pytest.mark.parametrize("fast", [lambda: 2 * ONES, lambda: ONES * torch.nan, lambda: ONES.view(2)])
def test_a_path_that_differs_or_fails_is_dropped_with_one_warning(fast):
    with pytest.warns(UserWarning, match="without this path") as warned:
        assert not check(fast) and not check(ONES.clone)
    assert len(warned) == 1


def test_no_verdict_comes_of_a_broken_model_or_a_lack_of_memory():
    def allocate():
        raise torch.OutOfMemoryError

    with warnings.catch_warnings(action="error"):
        assert not check(ONES.clone, plain=ONES * torch.nan)
        with pytest.raises(torch.OutOfMemoryError):
            check(allocate)
        assert check(ONES.clone)


@with_onednn
def test_a_wrong_onednn_is_not_used(monkeypatch):
    monkeypatch.setattr(linear, "packed", torch.neg)
    with pytest.warns(UserWarning, match="without oneDNN"):
        assert not linear.onednn_applies(ONES)


@with_onednn
def test_a_wrong_tiled_encoder_is_not_used(tiny_judge, monkeypatch):
    audio = released.voice(16_000, 1.3).astype(np.float32)
    expected = ctc.CtcRecogniser(tiny_judge, "cpu").posteriors(audio)
    monkeypatch.setattr(wav2vec2, "packed", torch.neg)
    with pytest.warns(UserWarning, match="without the tiled encoder"):
        heard = ctc.CtcRecogniser(tiny_judge, "cpu").posteriors(audio)
    np.testing.assert_allclose(heard, expected, atol=5e-3)


def test_a_wrong_fused_attention_is_not_used(llama, monkeypatch):
    takes, fused = [mi.Take("t", "abc", [1, 2, 3])], attention._fused
    with mi.fast_paths(False):
        (expected,) = teacher_force(llama, takes, attention_layers=[1])
    monkeypatch.setattr(attention, "_fused", lambda *given: [2 * x for x in fused(*given)])
    with pytest.warns(UserWarning, match="without fused attention"):
        (capture,) = teacher_force(llama, takes, attention_layers=[1])
    torch.testing.assert_close(capture.attention, expected.attention)


@pytest.mark.parametrize("family", ["csm", "qwen3-tts"])
def test_a_wrong_depth_loop_is_not_used(families, family, monkeypatch):
    model = mi.load(families[family], "cpu")
    with warnings.catch_warnings(action="error"):
        (expected,) = mi.generate(model, "Hi.", max_frames=4)
    agreement._verdicts.clear()
    monkeypatch.setattr(depth._FrameCache, "update", lambda _, key, value, layer: (key, -value))
    with pytest.warns(UserWarning, match="without the depth decoder"):
        (take,) = mi.generate(model, "Hi.", max_frames=4)
    assert take.frames.tolist() == expected.frames.tolist()


def test_the_in_place_cache_equals_transformers_as_it_grows_and_is_cut():
    ours, theirs = layers = cache._InPlaceLayer(), cache.DynamicLayer()
    for step, (keys, values) in enumerate(agreement.noise(200, 2, 3, 2, 1, 4)):
        rows = 3 if step <= 90 else 2
        torch.testing.assert_close(*(x.update(keys[:rows], values[:rows]) for x in layers), atol=0, rtol=0)
        for layer in layers if step == 90 else ():
            layer.reorder_cache(torch.tensor([2, 1]))
            layer.crop(-5)
    assert ours.get_seq_length() == theirs.get_seq_length() == 195
