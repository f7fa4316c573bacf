"""Kill each long command at random moments, resume it, and compare the end with an unbroken run.

One kill in five is a Ctrl-C.
"""

import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import torch

import mechinterp as mi
from benchmarks.harness import measured, say
from tests import tiny
from tests.runs import assert_same_run, work_files, write_flow_recipe

KILLS = {"run": 20, "patch": 15, "flow train": 15}


def _quietly(work, out):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    work(out)


def _finished_work(out):
    patched = {path: path.stat().st_mtime_ns for path in out.glob("patching/**/*.json")}
    # A clip counts as finished once its batch's record is written; until then it may be made again.
    return {path: when for path, when in work_files(out).items() if path.suffix != ".flac"} | patched


def _updates(out):
    return len(torch.load(out / "checkpoint.pt")["losses"]) if (out / "checkpoint.pt").exists() else 0


def break_and_resume(name, work, same, folder, rng):
    """The command runs in a fork, which spares each attempt the imports."""
    unbroken, kills, rounds, midway = folder / f"{name} unbroken", 0, 0, 0
    seconds = measured(lambda: work(unbroken)).seconds
    while kills < KILLS[name]:
        out, rounds, process = folder / f"{name} {rounds}", rounds + 1, None
        while process is None or process.exitcode:
            before, updates = _finished_work(out), _updates(out)
            process = multiprocessing.get_context("fork").Process(target=_quietly, args=(work, out))
            process.start()
            process.join(rng.uniform(0, 0.45 * seconds) if kills < KILLS[name] else None)
            if process.is_alive():
                os.kill(process.pid, signal.SIGINT if kills % 5 == 4 else signal.SIGKILL)
                process.join()
                kills += 1
                midway += bool(_finished_work(out) or _updates(out))
            else:
                assert process.exitcode == 0, f"{name} failed on resuming"
            assert before.items() <= _finished_work(out).items()
            assert _updates(out) >= updates
        assert not list(out.rglob("*.partial"))
        same(out, unbroken)
    say(f"{name}: {kills} kills, {midway} with work saved. All {rounds} runs ended as the unbroken one did.")


def main():
    torch.set_num_threads(1)  # a fork cannot inherit a thread pool
    with tempfile.TemporaryDirectory() as name:
        folder, rng, demo = Path(name), np.random.default_rng(0), mi.load("demo", "cpu")
        study = {
            "model": "demo",
            "judge": str(tiny.save_judge(folder / "judge")),
            "device": "cpu",
            "seeds": [0],
        }
        study |= {"templates": ["t1", "t3"], "counts": [2, 6, 16], "families": ["word_rep", "control_word"]}
        study |= {"q_cells": "headline", "batch_size": 4}
        patching = {"templates": ["t1", "t3"], "counts": [3, 4], "seeds": [0], "doses": [1], "layers": [2]}
        recipe = write_flow_recipe(
            folder, lambda words: demo.voiced(torch.tensor(demo.lexicon.renditions[words[0]][0]))
        )

        def same_file(file):
            def compare(ours, theirs):
                assert (ours / file).read_bytes() == (theirs / file).read_bytes()

            return compare

        commands = {
            "run": (lambda out: mi.run(out=out, **study), assert_same_run),
            "patch": (
                lambda out: mi.patch_counts(
                    mi.prepare(out=out, **study | {"batch_size": 64, "budget_s": 8}, patching=patching)
                ),
                same_file("results/patching_runs.csv"),
            ),
            "flow train": (
                lambda out: mi.train_flow(recipe, out, "cpu", updates=800, checkpoint_every=100),
                same_file("model.safetensors"),
            ),
        }
        for command, (work, same) in commands.items():
            break_and_resume(command, work, same, folder, rng)
