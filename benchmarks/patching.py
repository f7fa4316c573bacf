"""One receiver's patching conditions, against running each through a hooked `generate`."""

import tempfile

import torch

import mechinterp as mi
from benchmarks.commands import command
from benchmarks.harness import SMOLLM, at_least, at_most, say, timed
from mechinterp.engine.hooks import Sites
from mechinterp.judge.hearing import hear
from mechinterp.study.bench import Bench
from mechinterp.study.patch_design import Design


def hooked_generate(bench, item, condition, length):
    """The usual way: one `generate` call with a forward hook, then the judge."""
    model, steps = bench.model, []

    def hook(edit, output):
        steps.append(frame := len(steps))
        if frame in edit.frames:
            output[:, -1] = edit.change(output[:, -1], Sites(torch.tensor([0]), torch.tensor([frame])))

    handles = [
        model.blocks[e.layer].register_forward_hook(lambda _, __, out, e=e: hook(e, out))
        for e in condition.edits
    ]
    ids, sampling = torch.tensor([model.prompt(item.text).penalised]), model.sampling
    options = (
        {"do_sample": True, "temperature": sampling.temperature, "top_k": sampling.top_k}
        if sampling.temperature
        else {}
    )
    # It makes as many frames as we did, so that sampling luck does not change the work.
    output = model.lm.generate(ids, max_new_tokens=length, min_new_tokens=length, pad_token_id=0, **options)
    for handle in handles:
        handle.remove()
    return mi.Take("t", item.text, output[0, ids.shape[1] :])


def judged(run, item, take):
    """With our judge, one clip after another."""
    output = mi.render(run.model, take)
    return hear(run.judge(run.study.judge), output, run.model.sample_rate, item) if run.speaks else output


def compare(name):
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(run := mi.prepare(out=folder, model=name, device="cpu"))
        design, item = Design(bench, run.study.patching), bench.item("word_rep", "t3", 24)
        conditions = [
            *design.baseline_and_self(item),
            *design.control_conditions(item, 0),
            *design.main_conditions(item, 0),
        ]
        ours, rows = timed(lambda: bench.outcomes(item, 0, conditions))
        generating, _ = timed(lambda: bench.outcomes(item, 0, conditions))  # now nothing is left to judge
        pairs = list(zip(conditions, rows, strict=True))
        theirs, takes = timed(
            lambda: [hooked_generate(bench, item, c, max(row["length"], 1)) for c, row in pairs]
        )
        judging, _ = timed(lambda: [judged(run, item, take) for take in takes])
    say(f"{name}: {len(rows)} conditions, {len({row['output'] for row in rows})} distinct outputs")
    at_least(f"generating ({generating:.1f} s against {theirs:.1f} s)", theirs / generating, 6)
    at_least(f"with judging ({ours:.1f} s against {theirs + judging:.1f} s)", (theirs + judging) / ours, 6)


def main():
    compare("demo")
    compare(f"text:{SMOLLM}")
    with tempfile.TemporaryDirectory() as folder:
        mi.prepare(out=folder)
        at_most("the default experiment on demo", command("patch", folder)[0] / 60, 15, " min")
        say(f"  {mi.Run(folder).summary['patching']}")
        say(mi.Run(folder).results["patching_doses"].to_string())
