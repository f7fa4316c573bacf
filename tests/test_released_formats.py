"""Folders of each released format. Never regenerate these: they stand for users' stored work."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import mechinterp as mi

DATA = Path(__file__).parent / "data"


def test_format_1_opens_whole_and_can_be_analysed_again(tmp_path, cli):
    folder = shutil.copytree(DATA / "run-format-1", tmp_path / "run")
    run, written = mi.Run(folder), pd.read_csv(folder / "takes.csv")
    for column in ("take_id", "transcript", "count", "exact"):
        assert run.takes[column].tolist() == written[column].tolist()
    assert run.copies.word.tolist() == ["blue", "blue", "green", "bright"]
    ranks = run.results["rank"].set_index("take_id").whole
    with mi.open_states(folder) as states:
        assert sorted(states) == sorted(ranks.index)
        for take_id, rank in ranks.items():
            assert abs(mi.effective_rank(states[take_id].hidden_at(3)) - rank) < 1e-4
            assert states[take_id].attention.shape == (1, 4, len(states[take_id].frames), 10)
    assert cli("analyze", folder)[0] == cli("report", folder)[0] == 0


@pytest.fixture
def project(tmp_path):
    """A user's folder, moved here from where release 0.2.1 made it."""
    return shutil.copytree(DATA / "project-format-1", tmp_path / "project")


def contents(folder, *kinds):
    return {p: p.read_bytes() for kind in kinds for p in (folder / kind).rglob("[!.]*") if p.is_file()}


def test_a_run_with_conditions_q_and_patching_opens_whole(project):
    run, written = mi.Run(project / "run"), pd.read_csv(project / "run" / "takes.csv")
    for column in ("take_id", "transcript", "count", "count_a", "exact", "degenerate"):
        assert run.takes[column].tolist() == written[column].tolist()
    assert run.takes.condition.tolist() == [""] * 4 + ["greedy"] * 4
    pd.testing.assert_frame_equal(run.copies, pd.read_csv(run.path / "copies.csv"))
    assert set(run.results) == {path.stem for path in run.path.glob("results/*.csv")}
    assert run.summary.keys() >= {"behavior", "decoding", "rank", "jacobian", "probe", "flatness", "patching"}
    with mi.open_states(run.path) as states:
        assert {t: states[t].hidden.shape[1] for t in states} == written.set_index("take_id").frames[
            :4
        ].to_dict()


@pytest.mark.parametrize("commands", [["analyze", "report", "figures"], ["patch"], ["run"]])
def test_it_is_analysed_reported_and_resumed_without_redoing_work(project, cli, commands, monkeypatch):
    monkeypatch.chdir(project)
    kinds = "frames", "audio", "heard", "states", "maps", "patching"
    work, before = contents(project / "run", *kinds), mi.Run("run").results
    for command in commands:
        assert cli(command, "run")[0] == 0
    assert contents(project / "run", *kinds) == work
    assert "places" in json.loads((project / "run" / "study.json").read_text())
    for name in ("gaps", "decoding", "jacobian", "jacobian_windows", "patching", "patching_doses"):
        pd.testing.assert_frame_equal(mi.Run("run").results[name][before[name].columns], before[name])


def test_it_takes_another_seed_and_keeps_the_first(project):
    before = mi.Run(project / "run").takes
    after = mi.run(project / "study.toml", project / "run", seeds=[0, 1], counts=[2], analyses=["rank"]).takes
    pd.testing.assert_frame_equal(
        after.query("seed == 0")[["take_id", "transcript", "count"]].reset_index(drop=True),
        before.query("k == 2")[["take_id", "transcript", "count"]].reset_index(drop=True),
    )
    assert len(after) == 8


def test_a_flow_model_speaks_as_it_did_and_goes_on_training(project):
    sentences, losses = project / "speech" / "list.csv", pd.read_csv(project / "model" / "loss.csv").loss
    again = mi.diagnose_flow(project / "model", sentences, project / "again", removal=False)
    stored = pd.read_csv(project / "diagnosis" / "flow_updates.csv")
    assert again.tables["flow_updates"].relative_update.tolist() == pytest.approx(
        stored.relative_update, 1e-3
    )
    mi.train_flow(project / "speech" / "tiny.toml", project / "model", "cpu")
    resumed = pd.read_csv(project / "model" / "loss.csv").loss
    assert (len(losses), len(resumed), resumed[:4].tolist()) == (4, 8, losses.tolist())


def test_flow_results_open_and_export(project):
    assert "wer_by_steps" in mi.figure_tables(project / "evaluation")
    assert "relative_update" in mi.figure_tables(project / "diagnosis")
    with mi.open_states(project / "diagnosis") as states:
        assert [states[take_id].hidden.shape[0] for take_id in states] == [4] * 14


def test_a_flow_evaluation_resumes_after_its_project_has_moved(project):
    work, stored = (
        contents(project / "evaluation", "audio", "scores"),
        project / "evaluation" / "flow_scores.csv",
    )
    before = pd.read_csv(stored)
    mi.evaluate_flow(project / "model", project / "speech" / "list.csv", project / "evaluation", 2, 0)
    assert contents(project / "evaluation", "audio", "scores") == work
    pd.testing.assert_frame_equal(pd.read_csv(stored), before)


def test_a_quiet_take_keeps_the_count_that_it_was_given(project):
    (path,) = (project / "run").glob("heard/*/*.json")
    heard = json.loads(path.read_text())
    heard["wr_blue_t4_k02_s0"]["rms"] = 0.0005
    path.write_text(json.dumps(heard))
    assert mi.Run(project / "run").takes[["count", "outcome"]].iloc[0].tolist() == [0, "empty"]


def test_its_results_are_refused_once_its_settings_change(project):
    mi.prepare(project / "run", q_windows="words")
    assert mi.Run(project / "run").results.keys() == {"patching", "patching_doses", "patching_runs"}


def test_its_states_file_takes_more_takes(project, demo):
    (path,) = (project / "run").glob("states/*.h5")
    mi.record(demo, mi.Take("mine", "very", [1, 2, 3]), path, [3], [3])
    with mi.open_states(path) as states:
        assert (len(states), states["mine"].hidden.shape) == (5, (1, 3, 128))
