import numpy as np
import pytest
import torch

import mechinterp as mi
from mechinterp.engine import batching
from mechinterp.engine.decode import compacting_order
from tests import tiny
from tests.conftest import DEVICES

TEXTS = ["a", "very very very big", "the dog ran across the field", "no no"]
FAMILIES = [*tiny.CONFIGS, "llasa", "demo"]


def prompt_ids(model, text):
    return torch.tensor([model.prompt(text).penalised], device=model.device)


def before_each_step(model, monkeypatch, call):
    """`call(rows)`. A torch hook would not do, since a hooked model leaves the fast path."""
    logits = model.next_logits
    monkeypatch.setitem(vars(model), "next_logits", lambda hidden: call(len(hidden)) or logits(hidden))


def stepwise_logits(model, monkeypatch, text, **options):
    seen, logits = [], model.next_logits
    with monkeypatch.context() as patch:
        patch.setattr(model, "next_logits", lambda hidden: seen.append(logits(hidden)) or seen[-1])
        (take,) = mi.generate(model, text, **options)
    return take, torch.cat(seen)[: len(take.frames)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("penalty", [1.0, 1.4])
def test_a_mixed_batch_equals_upstream_one_at_a_time(checkpoints, family, penalty):
    model, budgets = mi.load(checkpoints[family], device="cpu"), [90, 7, 25, 16]
    takes = mi.generate(model, TEXTS, max_frames=budgets, temperature=0, repetition_penalty=penalty)
    stop = int(model.stop_ids[0])
    for take, budget in zip(takes, budgets, strict=True):
        ids = prompt_ids(model, take.text)
        theirs = model.lm.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=budget, do_sample=False,
            repetition_penalty=penalty, eos_token_id=stop, pad_token_id=stop,
        )[0, ids.shape[1] :].tolist()  # fmt: skip
        assert take.frames.tolist() + [stop] * (not take.hit_cap) == theirs


@pytest.mark.parametrize("name", ["smollm", "gpt2"])
def test_real_text_models_follow_their_generation_config(request, name):
    model = request.getfixturevalue(name)
    for take in mi.generate(model, TEXTS[1:3], max_frames=[12, 20]):
        inputs = model.tokenizer(take.text, return_tensors="pt")
        theirs = model.lm.generate(**inputs, max_new_tokens=len(take.frames))[0, inputs.input_ids.shape[1] :]
        assert take.frames.tolist() == theirs.tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_stepwise_logits_equal_teacher_forced_ones(checkpoints, monkeypatch, family, device):
    model = mi.load(checkpoints[family], device=device, dtype="float32")
    take, logits = stepwise_logits(model, monkeypatch, TEXTS[2], max_frames=30, temperature=1)
    assert len(take.frames) > 10
    torch.testing.assert_close(logits, mi.logits(model, take), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("changes", [{"top_k": 20}, {"top_p": 0.9, "repetition_penalty": 1.2}, {}])
def test_a_take_does_not_depend_on_its_batch(llama, changes):
    options = {"max_frames": 80, "temperature": 1.0, **changes}
    together = mi.generate(llama, TEXTS, seeds=[0, 1, 2], **options)
    assert len({take.frames.tobytes() for take in together}) == 12
    for take in together:
        (alone,) = mi.generate(llama, take.text, seeds=[take.seed], **options)
        assert np.array_equal(alone.frames, take.frames)


def test_finished_rows_leave_the_batch(llama, monkeypatch):
    sizes = []
    before_each_step(llama, monkeypatch, sizes.append)
    mi.generate(llama, TEXTS, max_frames=[1, 4, 2, 2])
    assert sizes == [4, 3, 1, 1]


def test_compacting_keeps_every_survivor_and_moves_the_fewest():
    for alive in np.random.default_rng(0).random((50, 9)) < 0.6:
        order = compacting_order(alive.tolist())
        assert sorted(order) == np.flatnonzero(alive).tolist()
        assert sum(row != place for place, row in enumerate(order)) == alive[alive.sum() :].sum()


def test_batches_shrink_to_the_memory_there_is(llama, monkeypatch):
    roomy, sizes = mi.generate(llama, TEXTS, max_frames=10), []
    monkeypatch.setattr(batching, "free_bytes", lambda device: 1000)
    before_each_step(llama, monkeypatch, sizes.append)
    tight = mi.generate(llama, TEXTS, max_frames=10)
    assert set(sizes) == {1}
    assert [t.frames.tolist() for t in tight] == [t.frames.tolist() for t in roomy]


def test_hit_cap_comes_from_the_stop_reason(demo):
    (free,) = mi.generate(demo, "very big.")
    length = len(free.frames)
    capped, stopped = mi.generate(demo, ["very big."] * 2, max_frames=[length, length + 1])
    assert (free.hit_cap, capped.hit_cap, stopped.hit_cap) == (False, True, False)
    assert len(capped.frames) == len(stopped.frames) == length


def test_a_models_position_limit_is_respected(checkpoints):
    model = mi.load(checkpoints["gpt2"])
    (take,) = mi.generate(model, "x" * 250, max_frames=100)
    assert (len(take.frames), take.hit_cap) == (7, True)
    with pytest.raises(mi.UserError, match=r"too long.*256"):
        mi.generate(model, ["short", "x" * 300])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_frames": [1, 2]}, "2 budgets for 1 texts"),
        ({"max_frames": 0}, "from 1 up"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"temperatur": 1}, "Did you mean 'temperature'"),
        ({"top_p": 2}, "top_p"),
    ],
)
def test_bad_arguments_are_named(llama, options, message):
    with pytest.raises(mi.UserError, match=message):
        mi.generate(llama, "abc", **options)
