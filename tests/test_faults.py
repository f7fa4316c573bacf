"""Kills, Ctrl-C, a full disk, bad numbers and limits. benchmarks/faults.py kills at many more moments."""

import errno
import resource
import shutil
import signal
import socket
import time
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from huggingface_hub import constants

import mechinterp as mi
from mechinterp.judge.ctc import CtcRecogniser
from mechinterp.runs import pipeline
from mechinterp.store.tables import MAX_FILE_BYTES
from tests.runs import SMALL, assert_same_run, no_room_past, start, work_files, write_flow_recipe


def test_kills_and_ctrl_c_lose_nothing_and_resuming_gives_the_unbroken_run(many_batches, tmp_path):
    (study, unbroken), rng, kept = many_batches, np.random.default_rng(0), {}
    for moment, how in (
        ("frames/*.json", signal.SIGKILL),
        ("states/.*.partial", signal.SIGKILL),
        ("states/*.h5", signal.SIGINT),
    ):
        process, seen = start("run", study, "--out", tmp_path), set(tmp_path.glob(moment))
        while process.poll() is None and set(tmp_path.glob(moment)) <= seen:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.02))
        process.send_signal(how)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == (130 if how == signal.SIGINT else -9)
        assert kept.items() <= work_files(tmp_path).items()
        kept = work_files(tmp_path)
    mi.run(study, tmp_path)
    assert kept.items() <= work_files(tmp_path).items()
    assert not list(tmp_path.rglob("*.partial"))
    assert_same_run(tmp_path, unbroken)


def test_a_full_disk_at_each_stage_is_one_error_and_leaves_nothing_half_written(tiny_judge, tmp_path, capsys):
    settings = SMALL | {
        "templates": ["t1"],
        "counts": [2, 6],
        "judge": tiny_judge,
        "analyses": ["behavior", "rank"],
    }
    unbroken, stopped = mi.run(out=tmp_path / "unbroken", **settings), []
    for size in (100, 20_000, 400_000):  # in study.json, in a clip, in the states
        with no_room_past(size), pytest.raises((mi.UserError, OSError), match="too large") as error:
            mi.run(out=tmp_path / "run", **settings)
        stopped.append(str(error.value))
        assert not list(tmp_path.rglob("*.partial"))
    assert [
        name in message for name, message in zip(("study.json", ".flac", ".h5"), stopped, strict=True)
    ] == [True] * 3
    assert_same_run(mi.run(out=tmp_path / "run", **settings).path, unbroken.path)


def test_a_full_disk_keeps_a_flow_models_last_checkpoint(say, tmp_path, monkeypatch):
    recipe, write = write_flow_recipe(tmp_path, say), Path.write_bytes
    whole = mi.train_flow(recipe, tmp_path / "whole", "cpu")

    def full_once_there_is_a_model(path, content):
        if (path.parent / "loss.svg").exists():
            write(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*checkpoint\.pt"):
        patch.setattr(Path, "write_bytes", full_once_there_is_a_model)
        mi.train_flow(recipe, tmp_path / "cut", "cpu")
    assert len(pd.read_csv(tmp_path / "cut" / "loss.csv")) == 4
    resumed = mi.train_flow(recipe, tmp_path / "cut", "cpu")
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


def test_a_capture_that_would_not_fit_the_disk_is_refused_before_it_starts(
    finished, tmp_path, monkeypatch, cli
):
    folder = shutil.copytree(finished.path, tmp_path / "run", ignore=shutil.ignore_patterns("states"))
    needed, usage = (
        sum(path.stat().st_size for path in finished.folder.states_files()),
        shutil.disk_usage(tmp_path),
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=int(0.9 * needed)))
    assert "Free some space" in cli("capture", folder)[2]
    assert not (folder / "states").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=int(1.1 * needed)))
    assert cli("capture", folder)[0] == 0


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_states_that_are_not_finite_are_counted_and_reach_no_estimate(finished, tmp_path, value, cli):
    spoilt, absent = (shutil.copytree(finished.path, tmp_path / name) for name in ("spoilt", "absent"))
    for folder in (spoilt, absent):
        with h5py.File(next(folder.glob("states/*.h5")), "r+") as file:
            take = file["wr_far_t3_k06_s0"]
            for name in ("hidden", "attention"):
                take[name][(-1, 0, 0) if folder == spoilt else ...] = value
        assert cli("analyze", folder)[0] == cli("report", folder)[0] == 0
    ours, without = mi.Run(spoilt), mi.Run(absent)
    assert ours.summary["not_finite"] == ["wr_far_t3_k06_s0"]
    assert "Takes with NaN or infinite states or logits: 1." in ours.folder.report_path.read_text()
    for name in ("rank", "probe", "flatness", "pointing"):
        assert ours.summary[name] == without.summary[name]
    assert np.isfinite(ours.summary["rank"]["gap"])


def test_an_arm_with_no_usable_take_is_not_estimated(tmp_path, cli):
    rows = [(item.id, "" if item.family == "control_word" else item.text) for item in mi.items(counts=[6, 8])]
    pd.DataFrame(rows, columns=["item_id", "transcript"]).to_csv(tmp_path / "t.csv")
    result = mi.panel(tmp_path / "t.csv", "paper")
    assert result.summary["panel"]["verdict"] == "not estimated"
    assert result.tables["exclusions"].set_index("exclusion").control_removed["degenerate"] == 12
    assert cli("panel", tmp_path / "t.csv", "--method", "paper", "--out", tmp_path / "out")[0] == 0


@contextmanager
def capped(seconds, spare_bytes):
    """Far more than a refusal needs, and far less than the refused work would."""

    def too_slow(*_):
        raise TimeoutError

    before, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGALRM, too_slow)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + spare_bytes, before[1]))
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_input_past_each_limit_is_refused_under_a_cap_on_memory_and_time(demo, tmp_path, cli):
    (tmp_path / "k.csv").write_text("template,text,target,counts\nu,A {} b.,very,99999999")
    (tmp_path / "text.csv").write_text(f"template,text,target,counts\nu,very {'b ' * 50_000},very,1024")
    (tmp_path / "words.csv").write_text(f"item_id,transcript\nct_very_t1_k32,{'quite ' * 2_000_000}")
    (tmp_path / "seeds.toml").write_text(f'model = "demo"\nseeds = {list(range(50_000))}')
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(40 * MAX_FILE_BYTES)
    (tmp_path / "clips").mkdir()
    soundfile.write(tmp_path / "clips" / "wr_very_t1_k02.flac", np.zeros(40_000, np.int16), 1)
    with capped(30, 400 << 20):
        for arguments, message in [
            (("stimuli", "--stimuli", tmp_path / "k.csv"), "from 1 to 1024"),
            (("stimuli", "--stimuli", tmp_path / "text.csv"), "2000"),
            (("score", tmp_path / "huge.csv"), "limit of 256 MB"),
            (("score", tmp_path / "words.csv"), "larger than field limit"),
            (("score", tmp_path / "clips"), "limit of 3600 seconds"),
            (("run", tmp_path / "seeds.toml"), "at most 1000"),
        ]:
            status, _, error = cli(*arguments)
            assert (status, message in error.replace(",", ""), len(error) < 400) == (2, True, True), error[
                :500
            ]
        with pytest.raises(mi.UserError, match="limit of 1,000,000 characters"):
            mi.generate(demo, "very " * 10_000_000)


@pytest.mark.parametrize("template", ["../../outside", "/tmp/outside", "a\\..\\b", "a/b", ".."])
def test_an_item_id_cannot_write_outside_the_run_folder(template, tmp_path, cli):
    (tmp_path / "mine.csv").write_text(f"template,text,target\n{template},The dog was {{}} big.,very")
    status, _, error = cli("stimuli", "--stimuli", tmp_path / "mine.csv")
    assert (status, "template" in error) == (2, True)


def test_nor_can_one_in_a_run_folder_from_someone_else(finished, tmp_path):
    folder = shutil.copytree(finished.path, tmp_path / "a" / "run")
    (folder / "study.json").write_text(
        (folder / "study.json").read_text().replace("wr_far_t3_k02", "../../outside")
    )
    with pytest.raises(mi.UserError, match="outside the folder"):
        mi.run(folder)
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["run"]


@pytest.mark.parametrize(
    "command", [("flow", "train"), ("flow", "evaluate", "f5-tts"), ("flow", "diagnose", "f5-tts")]
)
def test_flow_commands_leave_a_foreign_folder_alone(command, tmp_path, cli):
    (tmp_path / "loss.csv").write_text("precious")
    assert "holds other files" in cli(*command, "--out", tmp_path)[2]
    assert [path.name for path in tmp_path.iterdir()] == ["loss.csv"]


def test_a_take_whose_logits_overflow_is_a_counted_failure(checkpoints, tmp_path, monkeypatch):
    model = mi.load(checkpoints["llama"], "cpu").reader()
    monkeypatch.setattr("mechinterp.runs.pipeline.load_model", lambda study: model)
    run = pipeline.workspace(
        out=tmp_path,
        model=checkpoints["llama"],
        templates=["t1"],
        counts=[6],
        seeds=[0],
        analyses=["behavior", "rank"],
    )
    with model.head.register_forward_hook(
        lambda _, __, x: x.index_fill(0, torch.arange(len(x) - 1), torch.inf)
    ):
        pipeline.finish(run)
    assert (
        run.summary["not_finite"]
        == run.takes.take_id[run.takes.frames == 0].tolist()
        == ["wr_very_t1_k06_s0"]
    )
    assert run.summary["behavior"]["degenerate"] >= 1


def test_a_downloaded_judge_loads_without_a_network_and_without_retrying(judge, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address, waits = f"http://127.0.0.1:{closed.getsockname()[1]}", []
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("time.sleep", waits.append)
        assert CtcRecogniser(judge.name, "cpu").alphabet == judge.alphabet
    assert (waits, constants.HF_HUB_OFFLINE) == ([], False)
