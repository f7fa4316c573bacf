"""Receivers' patching conditions, against running each through a hooked `generate`."""

import tempfile

import soundfile
import torch

import mechinterp as mi
from benchmarks.generate import sampled_like
from benchmarks.harness import SMOLLM, against, agree, at_most, command, in_all, measured, say
from benchmarks.judge import transcribed
from mechinterp.engine.points import point_of
from mechinterp.engine.sites import Sites
from mechinterp.experiments.patching.design import Design
from mechinterp.judge.hearing import hear
from mechinterp.runs.paired import PairedTakes
from mechinterp.runs.pipeline import workspace


def hooked_generate(model, item, condition, length, **options):
    """The usual way: one `generate` call with a forward hook."""
    steps = []

    def hook(edit, output):
        steps.append(frame := len(steps))
        if frame in edit.frames:
            output[:, -1] = edit.change(output[:, -1], Sites(*torch.tensor([[0], [frame], [-1]])))

    handles = [
        model.blocks[point_of(model, e.layer).layer].register_forward_hook(
            lambda _, __, out, e=e: hook(e, out)
        )
        for e in condition.edits
    ]
    ids = torch.tensor([model.prompt(item.text).penalised])
    # It makes as many frames as we did, so that sampling luck does not change the work.
    output = model.lm.generate(ids, max_new_tokens=length, min_new_tokens=length, pad_token_id=0, **options)
    for handle in handles:
        handle.remove()
    return mi.Take("t", item.text, output[0, ids.shape[1] :])


def with_the_pipeline(run, takes):
    for take, path in zip(takes, paths := [run.path / f"{i}.wav" for i in range(len(takes))], strict=True):
        soundfile.write(path, mi.render(run.model, take), run.model.sample_rate)
    return transcribed(paths)


def with_our_judge(run, item, takes):
    """One clip after another."""
    return [
        hear(run.judge(run.study.judge), mi.render(run.model, take), run.model.sample_rate, item)
        for take in takes
    ]


def greedy_agrees(model, item, condition):
    (ours,) = mi.generate(model, item.text, max_frames=24, temperature=0, edits=condition.edits)
    return (
        hooked_generate(model, item, condition, len(ours.frames), do_sample=False).frames == ours.frames
    ).all()


def compare(name, receivers):
    with tempfile.TemporaryDirectory() as folder:
        paired = PairedTakes(run := workspace(out=folder, model=name, device="cpu"))
        design, model, work = Design(paired, run.study.table("patching")), paired.model, []
        for template, k, seed in receivers:
            item = design.item("word_rep", template, k)
            parts = (
                design.baseline_and_self(item),
                design.control_conditions(item, seed),
                design.main_conditions(item, seed),
            )
            work.append((item, seed, [condition for part in parts for condition in part]))
        # The second time, nothing is left to judge.
        ours, generating = (
            measured(lambda: [row for job in work for row in paired.compare(*job)]) for _ in range(2)
        )
        conditions = [(item, condition) for item, _, listed in work for condition in listed]
        theirs = measured(
            lambda: [
                hooked_generate(model, *pair, max(row["length"], 1), **sampled_like(model))
                for pair, row in zip(conditions, ours.result, strict=True)
            ]
        )
        distinct = len({row["output"] for row in ours.result})
        say(
            f"{name}, {len(conditions)} conditions with {distinct} distinct outputs: {ours}; generating "
            f"{generating}"
        )
        agree("greedy frames under an edit", greedy_agrees(model, *conditions[-1]))
        against("hooked generate, in generating", theirs, generating, 6)
        if run.speaks:
            judging = measured(lambda: with_the_pipeline(run, theirs.result))
            against("hooked generate and the pipeline", in_all([theirs, judging]), ours, 6)
        if run.speaks and len(work) == 1:
            judging = measured(lambda: with_our_judge(run, item, theirs.result))
            against("hooked generate and our own judge", in_all([theirs, judging]), ours, 6)


def main():
    compare("demo", [("t3", 24, 0)])
    compare("demo", [(template, 8, seed) for template in ("t1", "t5") for seed in range(5)])
    compare(f"text:{SMOLLM}", [("t3", 24, 0)])
    with tempfile.TemporaryDirectory() as folder:
        mi.prepare(out=folder)
        whole = command("patch", folder)
        at_most(f"mechinterp patch, the default experiment on demo ({whole})", whole.seconds / 60, 15, " min")
        say(f"  {mi.Run(folder).summary['patching']}")
        say(mi.Run(folder).results["patching_doses"].to_string())
