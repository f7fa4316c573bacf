"""The places inside attention, and edits of the prompt."""

import numpy as np
import pytest
import torch

import mechinterp as mi
from tests import tiny
from tests.conftest import DEVICES
from tests.every_family import assert_edits_reach_attention
from tests.test_backbones import Streaming

TAKE = mi.Take("t", "very big", np.random.default_rng(0).integers(250, size=12))
TEXTS = ["a long opening, then very big", "a long opening, then no", "far"]
PLACES = [f"blocks.1.attn.hook_{x}" for x in ("q", "k", "v", "rot_q", "rot_k", "attn_scores", "pattern")]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "demo"])
def test_each_place_reads_and_edits_as_in_transformer_lens(checkpoints, family):
    model = mi.load(checkpoints[family], device="cpu")
    bridge, inputs = mi.to_transformer_lens(model), mi.embeddings(model, TAKE)[:, :-1]
    cache = bridge.run_with_cache(inputs)[1]
    names = [name for name in PLACES if family != "gpt2" or "rot" not in name]
    for name, ours in mi.activations(model, TAKE, names, prompt=True).items():
        close(ours, cache[name][0])
        assert not ours.requires_grad
    for name in names:
        theirs = bridge.run_with_hooks(inputs, fwd_hooks=[(name, lambda x, hook: x.clamp(max=0.1))])
        ours = mi.logits(model, TAKE, [mi.Edit(name, mi.WHOLE_TAKE, lambda x, sites: x.clamp(max=0.1))])
        close(ours, theirs[0, -len(ours) :])
        assert (ours - mi.logits(model, TAKE)).abs().max() > 1e-2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_a_batch_is_edited_as_each_take_alone(checkpoints, family, device):
    model = mi.load(checkpoints[family], device=device, dtype="float32")
    assert_edits_reach_attention(model, TEXTS)
    with mi.fast_paths(False):
        assert_edits_reach_attention(model, TEXTS)


def test_streamed_text_is_edited_where_it_lies_among_the_frames():
    model = Streaming("", "cpu", torch.float32)
    model.name = "streaming"
    assert_edits_reach_attention(model, ["abcdef", "abc"])


@pytest.mark.parametrize("run", ["generate", "logits"])
def test_an_edit_of_one_takes_text_reaches_those_tokens_once_and_no_other_take(llama, run):
    seen, texts = [], [TEXTS[0], TEXTS[0], TEXTS[1]]

    def change(states, sites):
        seen.extend(zip(sites.takes.tolist(), sites.positions.tolist(), strict=True))
        return -states

    def outputs(edits):
        if run == "logits":
            return mi.logits(llama, [mi.Take("t", text, TAKE.frames) for text in texts], edits)
        return [torch.tensor(x.frames).float() for x in mi.generate(llama, texts, max_frames=12, edits=edits)]

    edited = outputs([mi.Edit("blocks.0.attn.hook_v", mi.characters(4, 29), change, take=1)])
    assert sorted(seen) == [(1, position) for position in range(4, 29)]  # a token a byte
    same = [
        x.shape == y.shape and torch.allclose(x, y, atol=1e-4)
        for x, y in zip(edited, outputs([]), strict=True)
    ]
    assert same == [True, False, True]


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "cohere", "gemma3_text", "phi"])
def test_shifted_keys_are_those_of_later_positions(tmp_path, kind):
    """Halves and neighbours as pairs, part of a head, and frequencies that differ by block."""
    model = mi.load(f"text:{tiny.save_layout(kind, tmp_path)}", device="cpu")
    inputs, name = mi.embeddings(model, TAKE)[:, :-1], "blocks.0.attn.hook_rot_k"
    positions = torch.arange(inputs.shape[1])[None]
    with torch.no_grad():
        later = model.stack(inputs_embeds=inputs, position_ids=positions + 9, use_cache=True).past_key_values
    shifted = mi.activations(model, TAKE, [name], [mi.shift_text([0], 3, 9)], prompt=True)[name]
    plain = mi.activations(model, TAKE, [name], prompt=True)[name]
    close(shifted[3:8], later.layers[0].keys[0].transpose(0, 1)[3:8])
    assert torch.equal(shifted[:3], plain[:3]) and torch.equal(shifted[8:], plain[8:])


def test_keys_of_a_joined_projection_are_turned_back(tmp_path):
    model, found = mi.load(f"text:{tiny.save_layout('gpt_neox', tmp_path)}", device="cpu"), []
    keys = mi.activations(model, TAKE, ["blocks.1.attn.hook_k"], prompt=True)["blocks.1.attn.hook_k"]
    zeroed = mi.Edit("blocks.1.attn.hook_k", mi.WHOLE_TAKE, lambda x, sites: 0 * x)
    assert mi.activations(model, TAKE, PLACES[4:5], [zeroed])[PLACES[4]].abs().max() < 1e-5
    with model.blocks[1].attention.query_key_value.register_forward_hook(lambda *x: found.append(x[2])):
        mi.logits(model, TAKE)
    close(keys, found[0][0].unflatten(-1, (keys.shape[1], 3, -1))[:, :, 1])


def test_logits_of_several_takes_with_the_stop_and_gradients(llama):
    takes = [TAKE, mi.Take("u", "no", TAKE.frames[:3]), TAKE, mi.Take("v", "no", [])]
    for take, ours in zip(takes, mi.logits(llama, takes, stop=True), strict=True):
        theirs = llama.lm(inputs_embeds=mi.embeddings(llama, take)).logits[0, -len(take.frames) - 1 :]
        close(ours, theirs)

    def score(by, **how):
        return mi.logits(llama, TAKE, [mi.shift_text([0, 1], 2, by)], **how).log_softmax(1)[:, 7].mean()

    score(by := torch.tensor(1.5, requires_grad=True), gradients=True).backward()
    assert float(by.grad) == pytest.approx(float(score(1.52) - score(1.48)) / 0.04, rel=0.02)
    assert mi.logits(llama, TAKE, gradients=True).requires_grad


def test_only_the_asked_rows_of_a_pattern_are_made(llama):
    shapes = []
    edit = mi.Edit("blocks.1.attn.hook_pattern", range(2, 5), lambda x, sites: shapes.append(x.shape) or x)
    close(mi.logits(llama, TAKE, [edit]), mi.logits(llama, TAKE))
    assert shapes == [(3, 4, len(TAKE.text) + len(TAKE.frames) - 1)]


@pytest.mark.parametrize(
    ("family", "edit", "message"),
    [
        ("gpt2", lambda: mi.shift_text([0], 0, 1), "has none"),
        ("bloom", lambda: mi.steer("blocks.0.attn.hook_v", range(2), np.ones(8)), "shared SDPA"),
        ("llama", lambda: mi.shift_text([0], 8, 1), "which has 8 characters"),
        ("llama", lambda: mi.shift_text([9], 0, 1), "out of range"),
        ("llama", lambda: mi.shift_text([0], -1, 1), "from 0 up"),
        ("llama", lambda: mi.shift_text([0], 0, np.nan), "finite shift"),
        ("llama", lambda: mi.shift_text([], 0, 1), "at least one block"),
        ("llama", lambda: mi.patch(0, mi.PROMPT, np.ones((3, 32))), "has 3 rows"),
    ],
)
def test_refusals(checkpoints, family, edit, message):
    with pytest.raises(mi.UserError, match=message):
        mi.generate(mi.load(checkpoints[family], device="cpu"), TAKE.text, max_frames=4, edits=[edit()])
