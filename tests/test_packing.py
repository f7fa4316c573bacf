"""Openings that texts share are read once, and nothing else about them changes."""

import numpy as np
import pytest
import torch

import mechinterp as mi
from mechinterp.accel.packing import Packing
from mechinterp.engine import decode, scheduling, teacher
from tests.conftest import DEVICES

TEXTS = [f"Once upon a time, {ending}" for ending in ("a b c", "a b", "a b", "zz", "a x y z w")] + ["x"]
TAKES = [
    mi.Take(str(i), text, np.random.default_rng(i).integers(250, size=size))
    for i, (text, size) in enumerate(zip(TEXTS, (4, 9, 5, 0, 1, 6), strict=True))
]


@pytest.mark.parametrize("seed", range(20))
def test_each_distinct_opening_has_one_place_and_every_sequence_comes_back(seed):
    rng = np.random.default_rng(seed)
    tokens = [tuple(rng.integers(2, size=rng.integers(1, 7))) for _ in range(rng.integers(1, 9))]
    sequences = [torch.tensor(each).float()[:, None] for each in tokens]
    packing = Packing(sequences, list(map(len, tokens)), sorted(range(len(tokens)), key=tokens.__getitem__))
    row, positions = packing.inputs["inputs_embeds"], packing.inputs["position_ids"]
    assert row.shape[1] == len({each[: n + 1] for each in tokens for n in range(len(each))})
    padded = packing.spread(torch.cat([row, positions[..., None]], 2)[:, None])
    for each, got in zip(tokens, padded[:, 0], strict=True):
        assert got[: len(each)].tolist() == [[token, n] for n, token in enumerate(each)]
    assert torch.equal(packing.gathered(padded)[:, 0, :, :1], row)


def captured(model, takes, edits):
    return {x.take.id: x for x in teacher.teacher_force(model, takes, [0, 2], [1], edits, final=True)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "mistral"])
def test_a_packed_capture_equals_each_take_alone(checkpoints, kind, device, monkeypatch):
    model, packed, taps = mi.load(checkpoints[kind], device, "float32"), [], teacher.attention_taps
    monkeypatch.setattr(teacher, "attention_taps", lambda *given: packed.append(given[2]) or taps(*given))
    together = captured(model, TAKES, [mi.Edit(0, range(2), lambda states, _: -states, take=1)])
    assert any(packed) == (kind != "mistral")  # which has a sliding window
    for take in TAKES:
        (alone,) = captured(
            model, [take], [mi.Edit(0, range(2), lambda states, _: -states)] * (take.id == "1")
        ).values()
        for part in ("hidden", "attention", "final"):
            torch.testing.assert_close(
                getattr(together[take.id], part), getattr(alone, part), atol=1e-3, rtol=1e-3
            )


def test_one_takes_nan_stays_out_of_those_that_share_its_opening(llama):
    spoil = mi.Edit(0, range(2, 3), lambda states, _: states * torch.nan, take=1)
    finite = {name: bool(x.hidden.isfinite().all()) for name, x in captured(llama, TAKES, [spoil]).items()}
    assert [name for name, whole in finite.items() if not whole] == ["1"]


def test_a_nan_in_one_prompt_ends_that_take_alone(checkpoints):
    model = mi.load(checkpoints["llama"], "cpu")
    jobs = [decode.Job("t", f"Once upon a time, {x} and on and on", 0, 5) for x in "abc"]
    (before,) = scheduling.generate_batches(model, jobs, mi.Sampling())
    prompt = model.prompt
    model.prompt = lambda text: (x := prompt(text), "a and" in text and x.embeds[-9].fill_(torch.nan))[0]
    (after,) = scheduling.generate_batches(model, jobs, mi.Sampling())
    assert [after[i].not_finite for i in range(3)] == [True, False, False]
    assert [after[i].frames.tolist() for i in (1, 2)] == [before[i].frames.tolist() for i in (1, 2)]


def test_generation_reads_a_shared_opening_once(llama, monkeypatch):
    mi.generate(llama, "checked", max_frames=1)
    read, gathered = [], Packing.gathered
    monkeypatch.setattr(Packing, "gathered", lambda *x: read.append(gathered(*x).shape[2]) or gathered(*x))
    mi.generate(llama, TEXTS, max_frames=1)
    prompts = [tuple(llama.prompt(text).penalised) for text in TEXTS]
    assert read[0] == len({ids[: n + 1] for ids in prompts for n in range(len(ids))})
