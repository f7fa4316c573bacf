"""With the switch off no fast path is entered, whenever the model was loaded, and results are the same."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mechinterp as mi
from mechinterp.accel import attention, cache, fused_blocks, graphs, linear, packing, slots
from mechinterp.accel import wav2vec2 as fast_wav2vec2
from mechinterp.backbones import depth
from mechinterp.engine import teacher
from mechinterp.judge import ctc, pool
from mechinterp.sampling import Euler
from mechinterp.switch import fast_paths
from tests import released, tiny

TEXTS = ["Once upon a time", "Once upon a hill", "x"]
ENTRANCES = [
    (slots.SlotContext, "__init__"),
    (cache._InPlaceLayer, "__init__"),
    (packing.Packing, "__init__"),
    (fused_blocks._Fused, "__init__"),
    (depth._FrameCache, "__init__"),
    (graphs, "recorder_for"),
    (attention, "_fused"),
    (fast_wav2vec2._TiledEncoder, "_tiled"),
    (pool, "_on_shares_of_the_cores"),
]


class NoOneDnn(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.namespace != "mkldnn"
        return function(*args, **(kwargs or {}))


@pytest.fixture
def assert_same_without(monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 0)

    def check(work, tolerance=1e-3):
        fast = work()
        with monkeypatch.context() as patch, fast_paths(False), NoOneDnn():
            for owner, name in ENTRANCES:
                patch.setattr(owner, name, lambda *_, owner=owner: pytest.fail(f"{owner} was entered"))
            torch.testing.assert_close(work(), fast, atol=tolerance, rtol=tolerance)

    return check


@pytest.mark.parametrize("family", ["llasa", "qwen3-tts", "csm"])
def test_generation_capture_and_q(families, family, assert_same_without):
    model = mi.load(families[family], "cpu")

    def work():
        edits = [mi.Edit("blocks.0.hook_attn_out", range(2), lambda states, _: -states)]
        takes = mi.generate(model, TEXTS, [0, 1], [4, 2, 3], edits=edits, batch_size=4)
        captures = [(x.hidden, x.attention) for x in teacher.teacher_force(model, takes, [1], [0])]
        return [take.frames for take in takes], captures, mi.map_singular_values(model, takes[0], 0, 1)

    assert_same_without(work)


def test_an_nnsight_edit(llama, assert_same_without):
    def intervention(stack, sites):
        stack.layers[0].output[:] *= -1

    edits = [mi.nnsight_edit(llama, range(2), intervention)]
    assert_same_without(
        lambda: [take.frames for take in mi.generate(llama, TEXTS, max_frames=4, edits=edits)]
    )


def test_flow_sampling(families, assert_same_without):
    flow = mi.load(families["f5"], "cpu").flow
    utterances = [flow.utterance("abc", None, 12, 0)]
    assert_same_without(lambda: list(flow.generate(utterances, Euler(steps=2))))


@pytest.mark.parametrize("norm", ["layer", "group"])
@pytest.mark.parametrize("on_at_load", [False, True])
def test_the_judge(norm, on_at_load, tmp_path, assert_same_without, monkeypatch):
    tiny.save_judge(tmp_path, feat_extract_norm=norm, do_stable_layer_norm=norm == "layer")
    with fast_paths(on_at_load):
        judge, encoder, tiles = ctc.CtcRecogniser(str(tmp_path), "cpu"), fast_wav2vec2._TiledEncoder, []
    judge.extractor.return_attention_mask = norm == "layer"  # as the released ones do
    tiled = encoder._tiled
    monkeypatch.setattr(encoder, "_tiled", lambda *x: tiles.append(x[-1]) or tiled(*x))

    def work():
        with pool.clip_mapper(judge) as each:
            return list(each(judge.posteriors, [released.voice(16_000, 1.3).astype(np.float32)]))

    assert_same_without(work, 5e-3)
    assert tiles.count(fast_wav2vec2._TILE_FRAMES) == linear.onednn_applies(torch.ones(1))
