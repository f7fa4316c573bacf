"""What every autoregressive family must do. The extras' tests use it too."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch

import mechinterp as mi
from mechinterp.engine.conformance import conformance
from mechinterp.engine.render import states_as_made
from mechinterp.engine.teacher import teacher_force
from mechinterp.experiments.circuit.dials import clock_dials
from mechinterp.experiments.circuit.reading_heads import reading_heads
from tests.released import TEXTS


def assert_edits_reach_attention(model, texts):
    """Each place, on the text and on frames: a generated batch has the states of each take read alone."""
    last = len(model.blocks) - 1

    def states_under(edits, run):
        seen = {}

        def keep(states, sites):
            seen.update(
                zip(zip(sites.takes.tolist(), sites.frames.tolist(), strict=True), states, strict=True)
            )
            return states

        return run([*edits, mi.Edit(last, mi.ALL_FRAMES, keep)]), seen

    def change(states, sites):
        return states * (1.5 + torch.arange(states.shape[-1], device=states.device).cos())

    for places in (["v", "rot_q", "rot_k"], ["q", "k", "attn_scores", "pattern"]):
        wheres = mi.characters(2), range(1, 4)
        edits = [mi.Edit(f"blocks.0.attn.hook_{x}", where, change) for x in places for where in wheres]
        takes, generated = states_under(edits, lambda x: mi.generate(model, texts, max_frames=6, edits=x))
        for row, take in enumerate(takes):
            (_, forced), (_, plain) = (
                states_under(own, partial(mi.logits, model, take, stop=not take.hit_cap))
                for own in (edits, [])
            )
            for (_, frame), state in forced.items():
                torch.testing.assert_close(generated[row, frame], state, atol=2e-4, rtol=2e-4)
            assert max((forced[key] - plain[key]).abs().max() for key in forced) > 1e-3


class Rewinder(mi.Controller):
    """Rewinds at some frames, forbids the stop, and notes what it sees at each frame that it draws."""

    heads = (1, 1), (0, 0)
    FORGETS: ClassVar = {4: range(1, 3), 6: range(0, 1), 9: range(4, 6), 12: range(2, 6)}  # by frames made

    def __init__(self, model):
        self.seen, self._stop_ids = {}, model.stop_ids

    def start(self, text, prompt):
        self.steps, self.remembered = self.seen.setdefault(text, []), []

    def attend(self, frame, attention):
        self.attention = attention

    def logits(self, logits):
        self.steps.append((list(self.remembered), self.attention, logits.clone()))
        return logits.index_fill(0, self._stop_ids, -torch.inf)

    def choose(self, made, drawn):
        self.remembered.append(drawn)
        if forget := self.FORGETS.get(len(made) + 1):
            del self.remembered[forget.start : forget.stop]
            return mi.Rewind(drawn, forget)
        return drawn


def assert_rewinds(model, texts, **how):
    """At each frame, a controller sees what a fresh pass over the remembered frames alone would give."""
    rewinder = Rewinder(model)
    takes = mi.generate(model, texts, max_frames=14, controller=rewinder, **how)
    for take in takes:
        steps = rewinder.seen[take.text]
        assert len(take.frames) == len(steps) == 14
        reads = [mi.Take("", take.text, [*past, take.frames[0].reshape(-1)]) for past, *_ in steps]
        fresh = {x.take: x for x in teacher_force(model, reads, attention_layers=[0, 1], final=True)}
        for read, (_, attention, logits) in zip(reads, steps, strict=True):
            np.testing.assert_allclose(attention, fresh[read].attention[[1, 0], [1, 0], -1].cpu(), atol=1e-4)
            own = logits.isfinite()
            torch.testing.assert_close(
                logits[own], model.logits(fresh[read].final[-1])[own], atol=1e-3, rtol=1e-3
            )
        states = torch.stack([fresh[read].final[-1] for read in reads])
        torch.testing.assert_close(states_as_made(model, take), states, atol=1e-4, rtol=1e-4)
    return takes


def assert_repairs(model):
    """Pieces are voiced apart, and a rewound take with every frame."""
    texts = ["very " * 5, "No."]
    (plain,) = mi.generate(model, texts[1], max_frames=8)
    brief = mi.Repair("brief", lambda model, text: [mi.Part(x, Brief(model)) for x in mi.split(text)])
    split, untouched = mi.generate(model, texts, max_frames=8, repair="split")
    assert (split.text, split.repair, untouched.repair) == (texts[0], "split", "")
    assert np.array_equal(untouched.frames, plain.frames)

    (take,) = mi.generate(model, texts[0], max_frames=20, repair=brief)
    clips = [
        mi.render(model, mi.Take("", x, take.frames[3 * i : 3 * i + 3]))
        for i, x in enumerate(mi.split(texts[0]))
    ]
    whole, apart = mi.render(model, take), np.concatenate(clips)
    assert len(whole) == len(apart) > 0
    assert (whole != apart).sum() <= 2 * 0.011 * model.sample_rate  # the two joins are faded
    rewound, _ = assert_rewinds(model, TEXTS)
    assert len(mi.render(model, rewound)) == len(mi.render(model, replace(rewound, pieces=())))


class Brief(mi.Controller):
    """Exactly three frames."""

    def __init__(self, model):
        self._stop_ids = model.stop_ids

    def logits(self, logits):
        return logits.index_fill(0, self._stop_ids, -torch.inf)

    def choose(self, made, drawn):
        return None if len(made) == 3 else drawn


def assert_can_be_explained(model, text):
    """Random weights give `explain` nothing to work on, so its parts are given frames at random."""
    rng = np.random.default_rng(0)
    prompt = model.prompt(text)
    length = 18 + max(0, prompt.text_positions[-1] - len(prompt))  # so that streamed text is reached
    frames = np.stack([rng.choice(ids, length) for ids in model.ordinary_ids], 1)
    longer, exact = mi.Take("longer", f"{text} more", frames), mi.Take("exact", text, frames[::-1][:12])
    count = mi.exit_decision(model, text, longer, [2, 4, 6, 8, 10], exact, [2, 4], temperature=50)
    knocked = count([mi.knock_out(0, mi.WHOLE_TAKE, 1)]) - count()
    assert mi.patch_sweep(count, None).effect[1] == pytest.approx(float(knocked), abs=2e-5)
    donor = mi.Take("donor", f"So {text}", count.take.frames[::-1])
    assert mi.patch_sweep(count, donor, "attn.hook_k", method="attribution").effect.abs().sum() > 0
    assert mi.direct_attribution(count).effect.abs().sum() > 0
    assert float(mi.logit_lens(count)[-1]) == pytest.approx(float(count()), abs=1e-4)
    assert reading_heads(model, [longer])[1].moving_attention.max() > 0
    spoken, plain = SimpleNamespace(take=longer), mi.logits(model, longer)
    sentence = SimpleNamespace(
        model=model, spoken=spoken, period=2, first_moved_character=2, first_moved_frame=4
    )
    moves = [
        (mi.logits(model, longer, x.edits(sentence, 1)) - plain).abs().max() for x in clock_dials(model, [])
    ]
    assert max(moves) > 1e-4


def assert_conforms(name, **loading):
    for dtype in ("bfloat16", "float32"):
        model = mi.load(name, dtype=dtype, **loading)
        checks = list(conformance(model, TEXTS))
        assert [check for check in checks if not check.passed] == []

    texts = [*TEXTS, "very " * 5, "No."]
    together = mi.generate(model, texts, seeds=[0, 1], max_frames=[3, 14, 9, 20], batch_size=3)
    for take, budget in zip(together[1::2], [3, 14, 9, 20], strict=True):
        assert np.array_equal(
            mi.generate(model, take.text, seeds=1, max_frames=budget)[0].frames, take.frames
        )
    assert_edits_reach_attention(model, TEXTS)
    assert_repairs(model)
    assert_can_be_explained(model, TEXTS[1])
    spans = model.prompt(TEXTS[1]).text_spans
    assert "".join(TEXTS[1][start:end] for start, end in spans) == TEXTS[1]
    return model


def assert_wraps_in_transformer_lens(model):
    (take,) = mi.generate(model, TEXTS[1], max_frames=5)
    logits, cache = mi.to_transformer_lens(model).run_with_cache(mi.embeddings(model, take))
    with torch.no_grad():
        own = model.logits(model.stack(inputs_embeds=mi.embeddings(model, take))[0])
    torch.testing.assert_close(logits, own, atol=1e-4, rtol=1e-4)
    ours = mi.activations(model, take, ["blocks.1.hook_out"])["blocks.1.hook_out"]
    torch.testing.assert_close(cache["blocks.1.hook_out"][0, -len(ours) - 1 : -1], ours, atol=1e-4, rtol=1e-4)


def assert_runs_a_whole_study(name, out, judge, budget_s, **settings):
    """By the paper's method, which analyses takes even if they are noise."""
    patching = {
        "templates": ["t1", "t3"],
        "counts": [4],
        "seeds": [0],
        "doses": [1],
        "layers": [1],
        "frames": [0, 2],
    }
    run = mi.run(
        out=out, model=name, judge=judge, method="paper", budget_s=budget_s, seeds=[0], patching=patching,
        families=["word_rep", "control_word"], templates=["t1", "t3"], counts=[2, 6],
        analyses=["behavior", "rank", "jacobian", "probe", "flatness", "patching"], **settings,
    )  # fmt: skip
    assert len(run.takes) == 8
    assert run.summary["patching"]["self_patch_exact"]
    take = max(run.generated_takes().values(), key=lambda take: len(take.frames))
    assert mi.map_singular_values(run.model, take, anchor=0, lag=2)[0] > 0
    with mi.open_states(out) as states:
        attention = states[take.id].attention
    assert attention.shape[2:] == (len(take.frames), len(run.model.prompt(take.text).text_spans))
    assert 0 < attention.sum(-1).max() <= 1 + 1e-5
