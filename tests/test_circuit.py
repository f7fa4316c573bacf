"""Measures and their sweeps, against TransformerLens and against plain passes."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from transformer_lens import patching

import mechinterp as mi
from mechinterp.circuit.head_sets import smallest_set
from mechinterp.circuit.replay import Branch
from tests import tiny
from tests.conftest import DEVICES
from tests.every_family import assert_can_be_explained
from tests.test_backbones import Streaming

FRAMES = np.random.default_rng(0).integers(250, size=9)
TAKE, DONOR = mi.Take("t", "so very big", FRAMES), mi.Take("d", "so fary big", FRAMES)


def difference(logits):
    return (logits[-4:, 7] - logits[-4:, 9]).sum()


def close(ours, theirs):
    np.testing.assert_allclose(
        np.asarray(ours, float).ravel(), theirs.detach().cpu().ravel(), atol=2e-4, rtol=2e-4
    )


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def pair(request, checkpoints):
    model = mi.load(checkpoints[request.param], device="cpu")
    bridge = mi.to_transformer_lens(model)
    own, donor = (torch.tensor([[*model.prompt(x.text).ids, *x.frames[:-1]]]) for x in (TAKE, DONOR))
    return mi.Measure(model, TAKE, difference), bridge, own, bridge.run_with_cache(donor)[1]


@pytest.mark.parametrize(
    ("theirs", "place", "by"),
    [
        (patching.get_act_patch_attn_head_out_all_pos, "attn.hook_z", None),
        (patching.get_act_patch_attn_head_k_all_pos, "attn.hook_k", "head"),
        (patching.get_act_patch_attn_head_pattern_all_pos, "attn.hook_pattern", "head"),
        (patching.get_act_patch_resid_pre, "hook_resid_pre", "position"),
    ],
)
def test_exact_sweeps_equal_transformer_lens(pair, theirs, place, by):
    measure, bridge, tokens, cache = pair
    with torch.no_grad():
        expected = theirs(bridge, tokens, cache, lambda logits: difference(logits[0])) - measure()
    assert expected.abs().max() > 0.01
    close(mi.patch_sweep(measure, DONOR, place, by).effect, expected)


def test_attribution_is_the_gradient_times_the_change(pair):
    measure, bridge, tokens, cache = pair
    for place in ("attn.hook_z", "attn.hook_v"):
        names, own = [f"blocks.{layer}.{place}" for layer in range(3)], []

        def keep(x, hook, own=own):
            own.append(x if x.requires_grad else x.clone().requires_grad_())
            return own[-1]

        value = difference(bridge.run_with_hooks(tokens, fwd_hooks=[(x, keep) for x in names])[0])
        each = zip(names, own, torch.autograd.grad(value, own), strict=True)
        expected = torch.cat([((cache[name] - x) * gradient).sum(3) for name, x, gradient in each])
        close(
            mi.patch_sweep(measure, DONOR.text, place, ["position", "head"], method="attribution").effect,
            expected,
        )


@pytest.mark.parametrize("device", DEVICES)
def test_a_longer_donor_is_lined_up_from_the_end_and_none_is_zeros(checkpoints, device):
    model, name = mi.load(checkpoints["llama"], device=device, dtype="float32"), "blocks.1.attn.hook_v"
    measure, longer = mi.Measure(model, TAKE, difference), replace(TAKE, text="so, so very big")
    states = mi.activations(model, longer, [name], prompt=True)[name][4:]
    expected = measure([mi.patch(name, mi.characters(2), states)]) - measure()
    for fast in (True, False):
        with mi.fast_paths(fast):
            close(mi.patch_sweep(measure, longer, name[9:], "block", mi.characters(), [1]).effect, expected)
    shorter = mi.patch_sweep(measure, "so big", "hook_resid_pre", "position", layers=1)
    assert shorter.position[shorter.effect.isna()].tolist() == [3, 4, 5, 6, 7]  # "very "
    knocked = measure.under_each([[mi.knock_out(2, range(3, 8), head)] for head in range(4)]) - measure()
    close(mi.patch_sweep(measure, None, where=range(3, 8), layers=[2]).effect, knocked)
    close(
        knocked[:1].cpu(), difference(mi.logits(model, TAKE, [mi.knock_out(2, range(3, 8), 0)])) - measure()
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma3_text", "streaming"])
def test_each_branch_is_read_as_if_it_alone_had_been_said(checkpoints, tmp_path, kind):
    if kind == "streaming":
        model = Streaming("", "cpu", torch.float32)
        (take,) = mi.generate(model, "abcdef", max_frames=9)
    else:
        layout = {
            "sliding_window": 6,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        }
        name = checkpoints.get(kind) or f"text:{tiny.save_layout(kind, tmp_path, **layout)}"
        model, take = mi.load(name, device="cpu"), TAKE
    branches = [
        Branch(2, take.frames[5:8]),
        Branch(0, take.frames[3:4]),
        Branch(len(take.frames), take.frames[:2]),
    ]

    def favour_own(scores, sites):
        return scores + 2 * (torch.arange(scores.shape[2]) == sites.positions[:, None, None])

    edits = [mi.Edit("blocks.0.attn.hook_attn_scores", range(2, 99), favour_own)]
    said = [replace(take, frames=np.concatenate([take.frames[:at], x])) for at, x in branches]
    rows = [
        x[at + 1 :] for (at, _), x in zip(branches, mi.logits(model, said, edits, stop=True), strict=True)
    ]
    measure = mi.Measure(model, take, lambda logits: logits[1:], [0], branches)
    close(measure(edits), torch.cat(rows))
    close(measure.under_each([[], edits])[1], torch.cat(rows))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_every_part_of_explain_runs(checkpoints, family, device):
    assert_can_be_explained(mi.load(checkpoints[family], device=device, dtype="float32"), TAKE.text)


def test_direct_effects_and_the_lens(pair):
    measure, bridge, tokens, _ = pair
    table, cache = mi.direct_attribution(measure), bridge.run_with_cache(tokens)[1]
    norm, final = (
        measure.model.stack.get_submodule("ln_f" if hasattr(measure.model.stack, "h") else "norm"),
        cache["resid_post", 2],
    )
    centred = (lambda x: x - x.mean(-1, keepdim=True)) if hasattr(norm, "bias") else lambda x: x
    scale = (centred(final).square().mean(-1, keepdim=True) + getattr(norm, "eps", 1e-6)).sqrt()
    written = torch.einsum("phd,hdw->hpw", cache["blocks.1.attn.hook_z"][0], bridge.W_O[1])
    expected = [difference(measure.model.head(centred(x) / scale[0] * norm.weight)) for x in written]
    close(table.query("layer == 1 and place == 'attn.hook_z'").effect, torch.stack(expected))
    close(table.effect.sum(), measure())  # these models' biases are zero
    lens = [difference(measure.model.head(norm(cache["resid_post", x][0]))) for x in range(3)]
    close(mi.logit_lens(measure), torch.stack(lens))


def test_the_search_finds_any_planted_set_that_covers_for_itself():
    rng = np.random.default_rng(0)
    for size in (1, 3, 7):
        heads = [divmod(int(x), 16) for x in rng.permutation(512)]
        planted, trials = {heads[i] for i in rng.choice(512, size, replace=False)}, []
        found = smallest_set(heads, lambda own, p=planted, t=trials: t.append(0) or -(p <= set(own)), 0.9)
        assert set(found.heads) == planted and len(trials) < 25 * size


def test_no_head_of_a_smallest_set_can_be_spared(llama):
    measure = mi.Measure(llama, TAKE, lambda logits: logits.softmax(1).amax(1).sum())
    found = mi.smallest_head_set(measure, None, share=0.8)

    def effect(heads):
        return float(measure([mi.knock_out(x, mi.WHOLE_TAKE, head) for x, head in heads]) - measure())

    assert found.effect_of_all == pytest.approx(effect([divmod(x, 4) for x in range(12)]), abs=1e-4)
    assert effect(found.heads) / found.effect_of_all >= 0.8
    assert all(effect(x) / found.effect_of_all < 0.8 for x in combinations(found.heads, len(found.heads) - 1))


def test_the_expected_count_predicts_free_generation_from_rough_times(demo):
    def said(k):
        codes, ends = [c for word in ("she", "said") for c in demo.lexicon.renditions[word][0]], []
        for _ in range(k):
            ends.append(len(codes := codes + demo.lexicon.renditions["no"][0]))
        codes += [c for word in ("to", "the", "offer") for c in demo.lexicon.renditions[word][0]]
        rough = np.array(ends) + np.random.default_rng(k).integers(-1, 1, k)
        return mi.Take("t", f"She said {'no ' * k}to the offer and then left the room.", codes), rough

    text = said(10)[0].text
    decision = mi.exit_decision(demo, text, *said(12), *said(4), copies=16)  # so some are said over again
    conditions = [[mi.shift_text([layer], 21, by)] for layer in (0, 3) for by in (-15, 0, 9, 18)]
    edits = [replace(each[0], take=4 * i + seed) for i, each in enumerate(conditions) for seed in range(4)]
    takes = mi.generate(demo, [text] * len(conditions), seeds=range(4), max_frames=200, edits=edits)
    free = np.reshape([mi.true_words(demo, take).count("no") for take in takes], (-1, 4)).mean(1)
    np.testing.assert_allclose(decision.under_each(conditions), free, atol=0.7)
    assert np.ptp(free) > 3 and decision.chances().cummax(0).values[8:10].round().tolist() == [0, 1]
    longer, ends = said(12)
    missed = mi.exit_decision(demo, text, longer, np.delete(ends, 1), *said(4), copies=16)
    assert missed.cuts == decision.cuts
    with pytest.raises(mi.UserError, match="would not have left the run after 6"):
        mi.exit_decision(demo, text, *said(12), *said(4), copies=6)
    by = torch.tensor(3.0, requires_grad=True)
    decision([mi.shift_text([3], 21, by)], gradients=True).backward()
    step = decision.under_each([[mi.shift_text([3], 21, x)] for x in (2.95, 3.05)]).diff() / 0.1
    assert float(by.grad) == pytest.approx(float(step), rel=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: mi.patch_sweep(x, mi.Take("d", "no", [1])), "Cut them to one length"),
        (lambda x: mi.patch_sweep(x, "no", "attn.hook_pattern"), "same length"),
        (lambda x: mi.patch_sweep(x, None, "hook_mlp_out", "head"), "has no heads"),
        (lambda x: mi.patch_sweep(x, None, by="heads"), "Did you mean 'head'"),
        (lambda x: mi.patch_sweep(x, None, where=range(50, 60)), "no position"),
        (lambda x: mi.patch_sweep(mi.Measure(x.model, TAKE, abs), None), "one number"),
        (lambda x: mi.patch_sweep(x, "so big", where=mi.characters(3, 7)), "prompt is shorter"),
        (lambda x: mi.patch_sweep(x.model, None), "Expected an mi.Measure"),
        (lambda x: mi.direct_attribution(mi.Measure(x.model, TAKE, torch.argmax)), "has a gradient"),
        (lambda x: x([mi.knock_out(0, range(50, 60), 0)]), "reaches no position"),
        (lambda x: x.under_each([mi.knock_out(0, range(5), 0)]), "must be a list"),
        (lambda x: mi.Measure(x.model, TAKE, difference, [10]), "from 0 to 9"),
        (lambda x: mi.exit_decision(x.model, "no", TAKE, [1, 3, 2, 4], TAKE, [1]), "must rise"),
    ],
)
def test_refusals(llama, call, message):
    with pytest.raises(mi.UserError, match=message):
        call(mi.Measure(llama, TAKE, difference))
