"""A user's own torch hooks see, and do, what they would under transformers' `generate` and `forward`."""

from contextlib import ExitStack
from functools import wraps

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import mechinterp as mi
from mechinterp.engine import batching
from mechinterp.engine.conformance import conformance

TEXTS = ["very big.", "The dog was very very very big.", "The dog was very big.", "very big."]
TAKES = [mi.Take(str(i), text, np.arange(5, 12 + 3 * i)) for i, text in enumerate(TEXTS[:3])]
FRAMES = 24


def nudged(output, by):
    """Each row's last position moves, by `by` times a fixed direction."""
    states = output[0] if isinstance(output, tuple) else output
    states[:, -1] += by * states[:, -1].std() * torch.arange(states.shape[-1]).sin()


def in_the_prompt(_, __, output):
    if (output[0] if isinstance(output, tuple) else output).shape[1] > 1:
        nudged(output, 9)


def by_row(_, __, output):
    nudged(output, torch.tensor([0, 3, -3, 1, 0, 2, -1, -2.0])[:, None])


def counting():
    calls = iter(range(10_000))
    return lambda _, __, output: nudged(output, 5 * (next(calls) % 4 == 1))


class Wrapped(nn.Module):
    def __init__(self, inner, hook):
        super().__init__()
        self.inner, self.hook = inner, hook

    def forward(self, x):
        self.hook(self, x, output := self.inner(x))
        return output


def replace_forward(module, hook, patch):
    forward = module.forward

    @wraps(forward)
    def replacement(*given, **named):
        hook(module, given, output := forward(*given, **named))
        return output

    patch.setitem(vars(module), "forward", replacement)


def everywhere(model, hook):
    return nn.modules.module.register_module_forward_hook(
        lambda module, *given: hook(module, *given) if module is model.blocks[0] else None
    )


CHANGES = {
    "the prompt's end": lambda model, _: model.blocks[1].register_forward_hook(in_the_prompt),
    "by row": lambda model, _: model.blocks[0].register_forward_hook(by_row),
    "stateful": lambda model, _: model.blocks[1].register_forward_hook(counting()),
    "head": lambda model, _: model.head.register_forward_hook(by_row),
    "embeddings": lambda model, _: model.lm.get_input_embeddings().register_forward_hook(counting()),
    "whole model": lambda model, _: model.lm.register_forward_hook(lambda *x: by_row(0, 0, x[2].logits)),
    "global": lambda model, _: everywhere(model, counting()),
    "a forward": lambda model, patch: replace_forward(model.blocks[1], counting(), patch),
    "a module": lambda model, patch: patch.setitem(
        model.blocks[1]._modules, "mlp", Wrapped(model.blocks[1].mlp, counting())
    ),
}


def padded(model, rows):
    rows = [torch.tensor(row) for row in rows]
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, padding_side="left")
    return {"input_ids": pad_sequence(rows, True, model.pad_id, "left"), "attention_mask": mask}


def upstream(model, inputs):
    stop = int(model.stop_ids[0])
    made = model.lm.generate(
        **inputs, max_new_tokens=FRAMES, do_sample=False, eos_token_id=stop, pad_token_id=model.pad_id
    )
    rows = [[*row, stop] for row in made[:, inputs["input_ids"].shape[1] :].tolist()]
    return [row[: row.index(stop)] for row in rows]


def ours(model, **options):
    takes = mi.generate(model, TEXTS, [0, 1], FRAMES, mi.Sampling(temperature=0), **options)
    return [take.frames.tolist() for take in takes]


def two_seeds(model):
    return padded(model, [model.prompt(text).ids for text in TEXTS for _ in range(2)])


@pytest.mark.parametrize(
    ("family", "change"),
    [*(("demo", change) for change in CHANGES), *((x, "by row") for x in ("gpt2", "bloom", "gemma2"))],
)
def test_takes_under_a_users_change_equal_transformers(checkpoints, family, change):
    model, results = mi.load(checkpoints[family], "cpu"), []
    inputs = two_seeds(model)
    for run in (lambda: ours(model), lambda: upstream(model, inputs)):
        with pytest.MonkeyPatch.context() as patch, CHANGES[change](model, patch) or ExitStack():
            results.append(run())
    assert not model.is_hooked
    assert results[0] == results[1] != ours(model)


def seen_by_every_module(root, run, skipping=None):
    seen = []

    def note(module, _, output):
        first = output if torch.is_tensor(output) else output[0]
        seen.append((module, first.clone()))

    with ExitStack() as handles:
        for module in set(root.modules()) - set(skipping.modules() if skipping else ()):
            handles.enter_context(module.register_forward_hook(note))
        run()
    return seen


def assert_same_calls(ours, theirs):
    assert [(module, x.shape) for module, x in ours] == [(module, x.shape) for module, x in theirs]
    torch.testing.assert_close([x for _, x in ours], [x for _, x in theirs], atol=1e-4, rtol=1e-4)


def test_every_module_sees_the_same_calls_though_rows_finish_and_nothing_is_checked_yet():
    model = mi.load("demo", "cpu")
    inputs, idle = two_seeds(model), mi.Edit("blocks.1.hook_mlp_out", range(4), lambda states, _: states)
    assert_same_calls(
        seen_by_every_module(model.lm, lambda: ours(model, edits=[idle])),
        seen_by_every_module(model.lm, lambda: upstream(model, inputs)),
    )
    assert len({len(frames) for frames in ours(model)}) > 1
    assert not seen_by_every_module(model.lm, lambda: list(conformance(model, TEXTS[:2])))


def test_a_depth_decoder_sees_the_same_calls(families):
    model = mi.load(families["csm"], "cpu")
    net, ids = model._net, model.tokenizer("<|begin|>[0]abc<|end|>", return_tensors="pt").input_ids
    greedy = {"max_new_tokens": 3, "do_sample": False, "depth_decoder_do_sample": False}
    for part in (net.depth_decoder, net.embed_text_tokens, net.lm_head, model.blocks[0]):
        assert_same_calls(
            seen_by_every_module(part, lambda: mi.generate(model, "abc", max_frames=3, temperature=0)),
            seen_by_every_module(part, lambda: net.generate(ids, **greedy)),
        )


@pytest.mark.parametrize("family", ["qwen3-tts", "cosyvoice2", "csm", "llasa"])
def test_a_hook_that_only_looks_changes_no_take_of_a_speech_family(families, family):
    model, shapes = mi.load(families[family], "cpu"), []
    texts, options = ["ab", "a longer one"], {"seeds": [0, 1], "max_frames": [2, 4]}
    expected = [take.frames.tolist() for take in mi.generate(model, texts, **options)]
    with model.blocks[0].register_forward_hook(lambda _, __, x: shapes.append(x.shape[:2])):
        assert [take.frames.tolist() for take in mi.generate(model, texts, **options)] == expected
    assert shapes == [(4, len(model.prompt(texts[1]))), *[(4, 1)] * 3]


def test_an_edit_and_a_hook_act_together(llama):
    inputs, vector, calls = two_seeds(llama), 9 * torch.arange(32).cos(), iter(range(FRAMES))

    def steer(_, __, output):
        output[:, -1] += vector * (next(calls) < 3)

    with llama.blocks[0].register_forward_hook(by_row):
        both, hooked = ours(llama, edits=[mi.steer(1, range(3), vector)]), ours(llama)
        with llama.blocks[1].register_forward_hook(steer):
            assert both == upstream(llama, inputs) != hooked


def test_teacher_forced_passes_equal_transformers_forward(checkpoints, tmp_path):
    model, eager = (mi.load(checkpoints["llama"], "cpu") for _ in range(2))
    eager.lm.set_attn_implementation("eager")
    rows = [[*model.prompt(take.text).ids, *take.frames[:-1]] for take in TAKES]
    inputs = padded(model, rows)
    for each in (model, eager):
        each.blocks[0].register_forward_hook(lambda _, __, x: nudged(x, 1 + torch.arange(len(x))[:, None]))
        each.lm.get_input_embeddings().register_forward_hook(in_the_prompt)
        each.head.register_forward_hook(in_the_prompt)
    theirs = eager.lm(**inputs, output_hidden_states=True, output_attentions=True)
    mi.record(model, TAKES, tmp_path / "s.h5", [1], [1])
    with mi.open_states(tmp_path / "s.h5") as states:
        for i, take in enumerate(TAKES):
            own, count = states[take.id], len(take.frames)
            np.testing.assert_allclose(own.hidden[0], theirs.hidden_states[2][i, -count:], atol=2e-3)
            weights = theirs.attentions[1][i, :, -count:, -len(rows[i]) :][..., : len(take.text)]
            np.testing.assert_allclose(own.attention[0], weights, atol=1e-4)
    alone, count = eager.lm(torch.tensor(rows[:1]), output_hidden_states=True), len(TAKES[0].frames)
    (found,) = mi.activations(model, TAKES[0], ["blocks.1.hook_out"]).values()
    torch.testing.assert_close(found, alone.hidden_states[2][0, -count:], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(mi.logits(model, TAKES[0]), alone.logits[0, -count:], atol=1e-3, rtol=1e-3)


def test_q_is_measured_through_one_pass_over_the_whole_take(llama):
    take, shapes = TAKES[2], []
    plain = mi.map_singular_values(llama, take, anchor=2, lag=3, top=2)
    with llama.blocks[0].register_forward_hook(lambda _, __, x: shapes.append(x.shape[:2])):
        np.testing.assert_allclose(mi.map_singular_values(llama, take, 2, 3, top=2), plain, rtol=1e-3)
    assert shapes == [(1, len(take.text) + len(take.frames) - 1)]


def test_what_would_mislead_a_hook_is_said(llama, monkeypatch):
    with llama.head.register_forward_hook(lambda *_: None):
        with pytest.raises(mi.UserError, match="runs alone"):
            ours(llama, edits=[mi.nnsight_edit(llama, range(2), lambda *_: None)])
        monkeypatch.setattr(batching, "free_bytes", lambda device: 1000)
        with pytest.warns(UserWarning, match="several batches"):
            mi.generate(llama, TEXTS[:2], max_frames=1)
