"""Shards, Ray, and two commands in one folder."""

import errno
import time

import psutil
import pytest

import mechinterp as mi
from mechinterp.runs.shards import Shard
from mechinterp.runs.stages.analyze import analyze
from mechinterp.runs.stages.synthesize import synthesize
from tests.runs import SMALL, assert_same_run, start, work_files, write_study


def test_shards_share_out_every_item_evenly_and_keep_pairs_together():
    items = mi.items(["core", "never-cycled"])
    parts = [Shard.parse(f"{number}/3").own(items) for number in (1, 2, 3)]
    assert sorted(item.id for part in parts for item in part) == sorted(item.id for item in items)
    sizes = [sum(len(item.text) for item in part) for part in parts]
    assert max(sizes) < 1.02 * min(sizes)
    assert sum(len({(item.template, item.k) for item in part}) for part in parts) == len(
        {(i.template, i.k) for i in items}
    )
    assert Shard.parse("0/3") == Shard.parse("3/3")
    for bad in ("4/3", "1", "1/0", "-1/2"):
        with pytest.raises(mi.UserError, match="written I/N"):
            Shard.parse(bad)


def test_shards_take_no_lock_and_the_last_one_writes_the_single_runs_results(
    finished, tmp_path, cli, monkeypatch
):
    def no_locks(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("filelock.FileLock.acquire", no_locks)
    study, out = write_study(tmp_path / "s.toml", SMALL), tmp_path / "run"
    assert cli("run", study, "--out", out, "--shard", "1/2")[:2] == (0, f"{out}\n")
    assert 0 < len(mi.Run(out).made()) < 24
    assert (any(out.glob("maps/*")), (out / "results").exists()) == (True, False)
    first = work_files(out)
    assert "Report:" in cli("run", study, "--out", out, "--shard", "2/2", "--device", "cpu")[1]
    assert first.items() <= work_files(out).items()
    assert_same_run(out, finished.path)
    ours, theirs = mi.Run(out).summary, finished.summary
    assert ours["behavior"] == theirs["behavior"]
    assert ours["jacobian"]["repeated"] == pytest.approx(theirs["jacobian"]["repeated"], rel=1e-3)


def test_a_second_command_waits_for_the_first_and_does_no_work_twice(many_batches, tmp_path):
    study, unbroken = many_batches
    processes = [start("run", study, "--out", tmp_path) for _ in range(2)]
    logs = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert logs.count("Synthesising: 96 to do") == logs.count("Capturing: 96 to do") == 1
    assert_same_run(tmp_path, unbroken)


def test_a_run_whose_folder_was_restarted_with_other_settings_stops(checkpoints, tmp_path):
    first, second = (
        mi.prepare(out=tmp_path, model=checkpoints["llama"], counts=[1], sampling={"temperature": t})
        for t in (1, 2)
    )
    with pytest.raises(mi.UserError, match=r"temperature was 2\.0 and is now 1\.0"):
        synthesize(mi.Workspace.on(first))
    assert not second.made()


def test_ray_survives_a_killed_worker_and_equals_a_single_process(many_batches, tmp_path):
    study, unbroken = many_batches
    process = start("run", study, "--out", tmp_path, "--executor", "ray", "--workers", 2, "--device", "cpu")
    while process.poll() is None and not any(tmp_path.glob("frames/*.json")):
        time.sleep(0.01)
    family = psutil.Process(process.pid).children(recursive=True)
    workers = [child for child in family if "_work" in " ".join(child.cmdline()[:1])]
    assert len(workers) == 2, process.communicate()[1]
    workers[0].kill()
    log = process.communicate()[1]
    assert process.returncode == 0, log
    assert_same_run(tmp_path, unbroken)
    assert (tmp_path / "report.html").exists()
    assert not psutil.wait_procs(family, timeout=20)[1]


def test_several_studies_each_get_a_folder(checkpoints, tmp_path, cli):
    settings = {"seeds": [0], "templates": ["t1"], "counts": [2], "analyses": ["behavior"]}
    studies = [
        write_study(tmp_path / f"{kind}.toml", settings | {"model": checkpoints[kind]})
        for kind in ("llama", "qwen3")
    ]
    assert cli("run", *studies, "--out", tmp_path / "panel")[1].count("Report:") == 2
    assert sorted(path.parent.name for path in tmp_path.glob("panel/*/report.html")) == ["llama", "qwen3"]
    assert "share a folder" in cli("run", studies[0], studies[0])[2]
    assert "Did you mean 'ray'" in cli("run", "--executor", "rey")[2]


def test_a_run_opened_earlier_follows_the_folder_and_does_not_undo_it(checkpoints, tmp_path):
    mi.run(
        out=tmp_path,
        model=checkpoints["llama"],
        templates=["t1"],
        counts=[1],
        seeds=[0],
        analyses=["behavior"],
    )
    earlier = mi.Run(tmp_path)
    mi.run(tmp_path, seeds=[0, 1], counts=[1, 2])
    analyze(mi.Workspace.on(earlier))
    assert mi.Run(tmp_path).summary["behavior"]["takes"] == 6
