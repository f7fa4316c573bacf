"""hook_attn_out and hook_mlp_out are what a block adds to the stream, whatever its layout."""

import copy

import numpy as np
import pytest
import torch

import mechinterp as mi
from mechinterp.engine import sublayers
from mechinterp.engine.conformance import conformance
from tests import tiny

TAKE = mi.Take("t", "very big", np.random.default_rng(0).integers(250, size=6))
PRE, ATTN, MLP, POST = (f"blocks.1.hook_{x}" for x in ("resid_pre", "attn_out", "mlp_out", "resid_post"))
# The parts whose weights, set to zero, silence the attention and the MLP in transformers' own code.
_LLAMA, _DENSE = (["self_attn.o_proj"], ["mlp"]), (["self_attention.dense"], ["mlp"])
SILENCERS = {
    "gpt2": (["attn.c_proj"], ["mlp"]),
    "gpt_neox": (["attention.dense"], ["mlp"]),
    "phi": (["self_attn.dense"], ["mlp"]),
    "opt": (["self_attn.out_proj"], ["fc2"]),
    "granitemoe": (["self_attn.o_proj"], ["block_sparse_moe"]),
    "granitemoeshared": (["self_attn.o_proj"], ["block_sparse_moe", "shared_mlp"]),
    "bloom": _DENSE,
    "falcon": _DENSE,
}


def loaded(kind, folder, dtype="float32", **changes):
    return mi.load(f"text:{tiny.save_layout(kind, folder, **changes)}", "cpu", dtype)


def sum_error(found):
    found = {name: x.float() for name, x in found.items()}
    return (found[PRE] + found[ATTN] + found[MLP] - found[POST]).norm() / found[POST].norm()


@pytest.mark.parametrize("kind", tiny.LAYOUTS)
def test_sublayers_add_up_and_zeroing_one_equals_removing_it_in_transformers(kind, tmp_path):
    model = loaded(kind, tmp_path)
    names, ids = [PRE, ATTN, MLP, POST], torch.tensor([model.prompt(TAKE.text).ids])
    plain = mi.activations(model, TAKE, names)
    assert sum_error(plain) < 1e-6
    halved = mi.activations(model, TAKE, names, [mi.Edit(MLP, range(2, 6), lambda states, _: states / 2)])
    assert torch.equal(halved[POST][:2], plain[POST][:2])
    torch.testing.assert_close((plain[POST] - halved[POST])[2:], plain[MLP][2:] / 2, atol=1e-4, rtol=1e-4)

    for name, parts in zip((ATTN, MLP), SILENCERS.get(kind, _LLAMA), strict=True):
        # In the last block, so that the prompt, which an edit leaves alone, does not matter.
        edits = [mi.Edit(name.replace("1", "2"), range(6), lambda states, _: 0 * states)]
        lm = copy.deepcopy(model.lm)
        block = lm.get_submodule(next(x for x, part in model.lm.named_modules() if part is model.blocks[2]))
        for weight in (weight for part in parts for weight in block.get_submodule(part).parameters()):
            weight.zero_()
        theirs = lm.generate(
            ids, max_new_tokens=6, min_new_tokens=6, output_logits=True, return_dict_in_generate=True
        )
        take = mi.Take("t", TAKE.text, theirs.sequences[0, -6:])
        torch.testing.assert_close(
            mi.logits(model, take, edits), torch.cat(theirs.logits), atol=2e-4, rtol=1e-3
        )
        (made, _) = mi.generate(model, [TAKE.text, "a longer text"], max_frames=6, edits=edits)
        assert made.frames.tolist() == take.frames.tolist()
        assert not torch.allclose(mi.logits(model, take), torch.cat(theirs.logits), atol=1e-3)


@pytest.mark.parametrize("kind", ["gemma3_text", "olmo2", "granitemoeshared"])
def test_the_proof_holds_in_bfloat16_and_doctor_reports_it(kind, tmp_path):
    model = loaded(kind, tmp_path, "bfloat16")
    assert sum_error(mi.activations(model, TAKE, [PRE, ATTN, MLP, POST])) < 0.01
    same = [mi.Edit(name, range(6), lambda states, _: states) for name in (ATTN, MLP)]
    assert torch.equal(mi.logits(model, TAKE, same), mi.logits(model, TAKE))
    assert {x.check: x.passed for x in conformance(model, ["abc", "a"])}["sublayers add up"]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("opt", {"do_layer_norm_before": False}), ("bloom", {"apply_residual_connection_post_layernorm": True})],
)
def test_a_block_that_is_no_sum_refuses_those_names_alone(kind, changes, tmp_path):
    model = loaded(kind, tmp_path, **changes)
    with pytest.raises(mi.UserError, match=f"has no {ATTN}.*Use {PRE}"):
        mi.activations(model, TAKE, [ATTN])
    with pytest.raises(mi.UserError, match=f"has no {MLP}"):
        mi.generate(model, "abc", edits=[mi.steer(MLP, range(900, 901), np.ones(32))])
    assert mi.activations(model, TAKE, [POST])[POST].shape == (6, 32)
    checks = {x.check: x.passed for x in conformance(model, ["abc", "a"])}
    assert checks["sublayers add up"] is None and False not in checks.values()


def test_a_place_that_reads_right_but_ignores_edits_is_refused(checkpoints, monkeypatch):
    monkeypatch.setattr(sublayers, "with_first", lambda value, first: value)
    with pytest.raises(mi.UserError, match="has no"):
        mi.activations(mi.load(checkpoints["llama"], "cpu"), TAKE, [MLP])


def test_a_sublayer_is_read_after_the_users_own_hook_on_it(checkpoints):
    model = mi.load(checkpoints["llama"], "cpu")
    model.blocks[1].self_attn.register_forward_hook(lambda _, __, output: (-output[0], output[1]))
    model.blocks[1].mlp = torch.nn.Sequential(model.blocks[1].mlp, torch.nn.Tanh())
    assert sum_error(mi.activations(model, TAKE, [PRE, ATTN, MLP, POST])) < 1e-6
