"""Mistakes are named in one line, and no self-check passes on NaN, zero or nothing."""

import math
import shutil

import pytest
import torch

import mechinterp as mi
from mechinterp.accel import fused_blocks
from mechinterp.accel.agreement import relative_error
from mechinterp.engine.conformance import conformance
from mechinterp.engine.spectrum import power_iteration, solve
from tests import tiny

TAKE = mi.Take("t", "abc", [1, 2, 3, 4])
CALLS = {
    "logits": mi.logits,
    "activations": lambda model, take: mi.activations(model, take, ["blocks.0.hook_out"]),
    "render": mi.render,
    "embeddings": mi.embeddings,
    "q": lambda model, take: mi.map_singular_values(model, take, 0, 1),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_wrong_take_or_model_is_named(llama, call):
    for model, take, message in [
        (llama, [[TAKE]], "one mi.Take, not a list"),
        (llama, "abc", "one mi.Take, not a str"),
        (llama, mi.Take("t", "abc", [1, 300]), "outside 0 to 299: 300, in frame 1"),
        (llama, mi.Take("t", "abc", [-1, 3]), "outside 0 to 299: -1"),
        (llama, mi.Take("t", None, [1, 2]), "non-empty string"),
        ("demo", TAKE, "mi.load returned, not a str"),
    ]:
        with pytest.raises(mi.UserError, match=message):
            CALLS[call](model, take)


def test_other_wrong_arguments_are_named(llama):
    edit = mi.Edit(0, range(2), lambda states, _: states)
    for call, message in [
        (lambda: mi.logits(llama, TAKE, edit), "edits must be a list"),
        (lambda: mi.logits(llama, TAKE, [torch.neg]), "must be an mi.Edit"),
        (lambda: mi.logits(llama, TAKE, [mi.Edit(0, range(2), torch.ones(32))]), "needs a function"),
        (lambda: mi.logits(llama, TAKE, [mi.Edit(0.5, range(2), edit.change)]), "block number"),
        (lambda: mi.activations(llama, TAKE, "blocks.0.hook_out"), "must be a list"),
        (lambda: mi.map_singular_values(llama, TAKE, 0, 1.5), "lag must be a whole number"),
        (lambda: mi.generate(llama, "abc", batch_size=-1), "batch_size"),
        (lambda: list(conformance(llama, [])), "at least one text"),
    ]:
        with pytest.raises(mi.UserError, match=message):
            call()


def test_a_tokenizer_larger_than_the_embeddings_is_named(families):
    for family in ("llasa", "csm", "qwen3-tts", "cosyvoice2"):
        model = mi.load(families[family], "cpu")
        model.tokenizer.add_tokens([f"<new{i}>" for i in range(400)])
        with pytest.raises(mi.UserError, match="The tokenizer gave token"):
            mi.generate(model, "a <new399>", max_frames=1)


@pytest.mark.parametrize(("ours", "theirs"), [([math.nan], [1.0]), ([math.inf],) * 2, ([0.0],) * 2, ([], [])])
def test_what_proves_nothing_is_no_agreement(ours, theirs):
    assert relative_error(torch.tensor(ours), torch.tensor(theirs)) == math.inf


def test_a_fused_block_that_gives_nan_is_not_used(llama, monkeypatch):
    expected = mi.generate(llama, "abc", max_frames=4)[0].frames.tolist()
    monkeypatch.setattr(fused_blocks._Fused, "mlp", lambda self, x: x * torch.nan)
    with pytest.warns(UserWarning, match="without a fused LlamaDecoderLayer: it differs"):
        assert mi.generate(llama, "abc", max_frames=4)[0].frames.tolist() == expected


def test_power_iteration_does_not_converge_on_infinity():
    gains = iter([1, 2, math.inf])
    (spectrum,) = solve([power_iteration(torch.ones(2))], lambda v: next(gains) * v, lambda u: u)
    assert not spectrum.converged


def test_the_weights_check_misses_no_weight_that_shares_a_name(families):
    model = mi.load(families["qwen3-tts"], "cpu")
    model._net.later_embeddings[0].weight[0, 0] = torch.nan  # "0.weight", as in the later heads
    assert next(conformance(model, ["abc", "a"])).passed is False


@pytest.mark.parametrize("value", [0, math.nan])
def test_a_head_that_cannot_be_checked_is_refused(checkpoints, value, tmp_path):
    lm = mi.load(checkpoints["llama"], "cpu").lm
    lm.lm_head.weight.fill_(value)
    lm.save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(mi.UserError, match="NaN, infinite or all zero"):
        mi.load(f"text:{tmp_path}")


def test_a_macs_files_beside_a_checkpoint_change_neither_its_revision_nor_its_weights(families, tmp_path):
    for family in ("llasa", "f5"):
        folder = shutil.copytree(families[family].partition(":")[2], tmp_path / family)
        for path in list(folder.rglob("*")):
            path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
        assert mi.load(f"{family}:{folder}").revision == mi.load(families[family]).revision
