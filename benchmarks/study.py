"""A whole study and each of its stages, through Python and the command line, against two baselines."""

import tempfile
from pathlib import Path

from benchmarks import limits
from benchmarks.harness import SMOLLM, against, agree, command, in_all, isolated, measured, say
from benchmarks.study_baselines import baselines
from mechinterp.checkpoints.loading import quiet
from mechinterp.runs.pipeline import workspace
from mechinterp.runs.stages import analyze, capture, judge, report, synthesize
from tests.runs import write_study

STAGES = {
    "synthesize": synthesize.synthesize,
    "judge": judge.judge,
    "capture": capture.capture,
    "analyze": analyze.analyze,
    "report": report.report,
}
TARGETS = {"the paper's way": 10, "batched generate and nnsight": 3}
ARMS = {"families": ["word_rep", "control_word"], "seeds": [11], "device": "cpu"}
TWELVE = {"templates": ["t1", "t2", "t3"], "counts": [6, 16]}


def by_stage(stages):
    return ", ".join(f"{name} {part.seconds:.1f}" for name, part in stages.items())


def through_python(study, folder):
    """What `mi.run` does, one stage at a time."""
    run = (opening := measured(lambda: workspace(study, folder))).result
    stages = {"load": opening}
    for name, stage in STAGES.items():
        stages[name] = measured(lambda stage=stage: stage(run))
        if name == "judge":
            run.loaded_judges.clear()
    return {name: part._replace(result=None) for name, part in stages.items()}


def through_commands(study, folder):
    first, *others = STAGES
    return {first: command(first, study, "--out", folder)} | {name: command(name, folder) for name in others}


def floor(run):
    if run.speaks:
        return "the recogniser's products", limits.hearing_floor(run.study.judge, run.takes.duration_s.sum())
    return "decoding", limits.decoding_floor(run.model, run.takes.frames)


def compare(model, each_command=True, **settings):
    with tempfile.TemporaryDirectory() as name, quiet():
        folder = Path(name)
        study = write_study(folder / "study.toml", {"model": model} | ARMS | settings)
        stages = isolated(through_python, study, folder / "python")
        ours, run = in_all(stages.values()), mi.Run(folder / "python")
        say(f"{model}, {len(run.takes)} takes, {run.study.q_cells} q cells")
        say(f"  Python: {ours} ({by_stage(stages)})")
        say(f"  mechinterp run: {(whole := command('run', study, '--out', folder / 'run'))}")
        others = ["run"]
        if each_command:
            say(f"  a command a stage: {by_stage(through_commands(study, folder / 'stages'))}")
            others.append("stages")
        agree(
            "Python's takes and the commands'",
            all(run.takes.equals(mi.Run(folder / x).takes) for x in others),
        )
        theirs, checks = isolated(baselines, run.path, folder)
        for (peer, target), parts in zip(TARGETS.items(), theirs, strict=True):
            against(f"{peer} [{by_stage(parts)}]", total := in_all(parts.values()), ours, target)
            say(f"    mechinterp run, which starts Python too: {total.seconds / whole.seconds:.2f}x")
        for what, agreed in checks.items():
            agree(what, agreed)
        say("  at this machine's best, {} alone would take {:.1f} s".format(*floor(run)))


def main():
    for model in "demo-twin", f"text:{SMOLLM}":
        compare(model, **TWELVE)
        compare(model)
    compare("demo-twin", each_command=False, q_cells="headline", **TWELVE)
