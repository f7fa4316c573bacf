"""With the switch off no fast path is entered, whenever the model was loaded, and results are the same."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mechinterp as mi
from mechinterp.accel import attention, cache, depth, fused_blocks, graphs, linear, packing, slots
from mechinterp.accel import wav2vec2 as fast_wav2vec2
from mechinterp.engine import teacher
from mechinterp.flow import dit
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
    monkeypatch.setattr(linear, "_HAS_AVX512", True)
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


def test_flow_sampling_and_training(families, assert_same_without, monkeypatch):
    monkeypatch.setattr(dit, "_FRAMES_BY_HEAD", range(10_000))
    flow = mi.load(families["f5"], "cpu").flow
    utterances, layer = [flow.utterance("abc", None, 12, 0)], torch.nn.Linear(8, 8)

    def work():
        with linear.trained_linear(layer), torch.enable_grad():
            gradient = torch.autograd.grad(layer(torch.ones(2, 8)).square().sum(), layer.weight)
        return list(flow.generate(utterances, Euler(steps=2))), gradient

    assert_same_without(work)


@pytest.mark.parametrize("norm", ["layer", "group"])
@pytest.mark.parametrize("on_at_load", [False, True])
def test_the_judge(norm, on_at_load, tmp_path, assert_same_without, monkeypatch):
    tiny.save_judge(tmp_path, feat_extract_norm=norm, do_stable_layer_norm=norm == "layer")
    with fast_paths(on_at_load):
        judge, by_head, entered = ctc.CtcRecogniser(str(tmp_path), "cpu"), fast_wav2vec2.attention_by_head, []
    judge.extractor.return_attention_mask = norm == "layer"  # as the released ones do
    monkeypatch.setattr(fast_wav2vec2, "attention_by_head", lambda *x: entered.append(1) or by_head(*x))

    def work():
        with pool.clip_mapper(judge) as each:
            return list(each(judge.posteriors, [released.voice(16_000, 1.3).astype(np.float32)]))

    assert_same_without(work, 5e-3)
    assert len(entered) == linear.onednn_applies(torch.ones(1))
