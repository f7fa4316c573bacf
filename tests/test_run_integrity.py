"""A run folder never contradicts itself, serves stale work, leaks a path or loses a file."""

import json
import re
import shutil
import unicodedata

import numpy as np
import pandas as pd
import pytest
import soundfile

import mechinterp as mi
from mechinterp.runs import making
from mechinterp.runs.stages import synthesize
from mechinterp.switch import fast_paths_are_on
from tests import released, tiny
from tests.runs import SMALL, assert_consistent, assert_same_run, work_files, write_flow_recipe, write_study

FEW = SMALL | {"templates": ["t4"], "counts": [16], "analyses": ["behavior", "rank", "jacobian"]}


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return mi.run(out=tmp_path_factory.mktemp("few"), **FEW)


@pytest.fixture
def copied(few, tmp_path):
    return shutil.copytree(few.path, tmp_path / "run")


def test_no_two_numbers_of_a_run_contradict_each_other(finished):
    takes = finished.takes
    assert (takes.exact != takes.exact_a).any() and not takes.exact.all()  # or this would show nothing
    assert_consistent(finished.path)


def test_nor_by_the_papers_method(tmp_path):
    run = mi.run(out=tmp_path, **SMALL | {"counts": [8], "method": "paper", "analyses": ["behavior", "rank"]})
    assert run.takes["count"].equals(run.takes.count_a)
    assert_consistent(tmp_path)


@pytest.mark.parametrize("deleted", [("frames",), ("frames", "audio")])
def test_old_records_never_serve_a_new_model(copied, tmp_path, deleted, twins):
    for name in deleted:
        shutil.rmtree(copied / name)
    again = mi.run(out=copied, **FEW | {"model": "demo-twin"})
    assert_same_run(copied, twins.path)
    for name in ("rank", "jacobian_windows"):
        pd.testing.assert_frame_equal(again.results[name], twins.results[name], rtol=1e-3)
    assert len(list(copied.glob("outdated/states/*.h5"))) == 1
    pictures = [
        set(re.findall(r"figures/takes/[^\"]+", x.folder.report_path.read_text())) for x in (again, twins)
    ]
    assert pictures[0] == pictures[1] != set()


@pytest.fixture(scope="module")
def twins(few, tmp_path_factory):
    run = mi.run(out=tmp_path_factory.mktemp("twin"), **FEW | {"model": "demo-twin"})
    assert not run.takes.duration_s.equals(few.takes.duration_s)
    return run


def test_nor_a_take_that_came_out_otherwise_when_made_again(few, copied, monkeypatch):
    """As in bfloat16, after a damaged batch has been deleted."""
    made = making.repaired_batches

    def shorter(*arguments, **how):
        for batch in made(*arguments, **how):
            for take in batch.values():
                take.frames = take.frames[:-40]
            yield batch

    shutil.rmtree(copied / "frames")
    monkeypatch.setattr(making, "repaired_batches", shorter)
    synthesize.synthesize(mi.Workspace(copied))
    with pytest.raises(mi.UserError, match="other settings or takes"):
        _ = mi.Run(copied).results
    run = mi.run(copied)
    assert (run.takes.duration_s + 3.2).tolist() == pytest.approx(few.takes.duration_s.tolist())
    with mi.open_states(copied) as states:
        assert [len(states[t].frames) for t in run.takes.take_id] == (few.takes.frames - 40).tolist()


def test_a_replaced_clip_is_heard_again(copied, say, cli):
    soundfile.write(copied / "audio" / "wr_blue_t4_k16_s0.flac", say(["blue"] * 3), 16_000)
    assert cli("judge", copied)[0] == 0
    assert mi.Run(copied).takes["count"][0] == 3
    assert "other settings or takes" in cli("figures", copied, "--out", copied / "x")[2]


@pytest.mark.parametrize(
    "change", [{"counts": [2]}, {"q_cells": "all"}, {"q_windows": "words"}, {"name": "x"}]
)
def test_results_do_not_outlive_their_settings(copied, change, cli):
    mi.prepare(copied, **change)
    for read in (lambda run: run.results, lambda run: run.summary, mi.panel, mi.figure_tables):
        with pytest.raises(mi.UserError, match="Run: mechinterp"):
            read(mi.Run(copied))
    assert cli("report", copied)[0] == 0
    assert "were exact" not in (copied / "report.html").read_text()
    mi.prepare(copied, **FEW | {"q_windows": "uniform"})
    assert "gaps" in mi.Run(copied).results


def test_nor_does_the_table_of_takes(copied):
    mi.prepare(copied, seeds=[0, 1])
    assert [path.parent.name for path in copied.rglob("takes.csv")] == ["outdated"]


def test_saved_tables_of_two_checkpoints_with_one_label_are_not_pooled(few, tmp_path):
    other = mi.run(out=tmp_path, **FEW | {"seeds": [1], "sampling": {"top_k": 2}, "analyses": ["behavior"]})
    paths = [run.path / "takes.csv" for run in (few, other)]
    for sources in (paths, map(pd.read_csv, paths), [few, paths[1]]):
        assert mi.panel(sources, bayes=False).tables["checkpoints"].repeated_n.tolist() == [1, 1]


def test_two_runs_of_one_checkpoint_pool_their_takes_and_neither_stands_for_both(few, tmp_path):
    other = mi.run(out=tmp_path, **FEW | {"seeds": [1], "analyses": ["behavior", "rank"]})
    pooled = mi.panel([few, other], bayes=False)
    assert pooled.tables["checkpoints"].repeated_n.tolist() == [2]
    assert "two runs of demo" in pooled.summary["rank"]["reason"]
    assert "capacity_gap" not in pooled.tables["inside"]


@pytest.mark.parametrize(
    ("sources", "message"), [([], "at least one"), (pd.DataFrame({"item_id": ["x"]}), "as a CSV")]
)
def test_a_panel_names_what_is_no_source(sources, message):
    with pytest.raises(mi.UserError, match=message):
        mi.panel(sources)


def test_a_count_that_was_changed_to_the_papers_is_not_ignored(finished, tmp_path):
    finished.takes.assign(exact=finished.takes.exact_a).to_csv(tmp_path / "takes.csv", index=False)
    with pytest.raises(mi.UserError, match="do not follow from the words"):
        mi.score(tmp_path / "takes.csv")


def test_tables_of_both_methods_may_be_stacked(finished, tmp_path):
    both = pd.concat([finished.scored(method=name).assign(model=name) for name in ("default", "paper")])
    both.to_csv(tmp_path / "both.csv", index=False)
    for source in (both, tmp_path / "both.csv"):
        gaps = mi.panel(source, bayes=False).tables["checkpoints"].gap
        assert gaps.tolist() == [finished.summary["behavior"]["gap"]] * 2


def test_a_hooked_models_patching_is_not_stored_as_the_runs(copied):
    run = mi.Run(copied)
    with (
        run.model.blocks[0].register_forward_hook(lambda *_: None),
        pytest.raises(mi.UserError, match="hooks"),
    ):
        mi.patch_counts(run)


def test_results_open_without_the_work_behind_them(few, copied):
    for name in ("frames", "heard", "audio", "states", "maps"):
        shutil.rmtree(copied / name)
    assert mi.Run(copied).summary == few.summary


def test_results_that_the_settings_drop_are_set_aside_and_a_users_files_stay(copied):
    mine = [copied / "results" / "mine.csv", copied / "figures" / "mine.svg", copied / "states" / "mine.h5"]
    for path in mine:
        path.write_text("precious")
    rank = (copied / "results" / "rank.csv").read_bytes()
    mi.run(copied, analyses=["behavior", "flatness"])
    assert [path.read_text() for path in mine] == ["precious"] * 3
    assert (copied / "outdated" / "results" / "rank.csv").read_bytes() == rank
    assert not [*copied.glob("results/rank*"), *copied.glob("figures/rank*")]


def files_that_name(text, folder):
    return [
        p.name for p in folder.rglob("*") if p.is_file() and str(text).lstrip("/").encode() in p.read_bytes()
    ]


def test_no_absolute_path_reaches_a_folder_and_a_moved_project_finds_its_model(tiny_judge, tmp_path, cli):
    (project := tmp_path / "private" / "project").mkdir(parents=True)
    (project / "mine.csv").write_text("template,text,target,fillers,counts\nu,It was {}.,very,big far,2 6")
    (project / "audit.csv").write_text("word,measurable\nvery,true")
    settings = {
        "model": f"llasa:{tiny.save_llasa(project / 'finetune')}",
        "voice": str(released.save_voice(project)),
        "voice_text": released.VOICE_TEXT,
        "stimuli": str(project / "mine.csv"),
        "audit": str(project / "audit.csv"),
        "judge": str(shutil.copytree(tiny_judge, project / "a" / "judge")),
        "other_judges": [str(shutil.copytree(tiny_judge, project / "b" / "judge"))],
        "likelihood_model": str(tiny.save_text_model("llama", project / "lm")),
    }
    run = mi.run(
        out=project / "run", seeds=[0], budget_s=1, analyses=["behavior", "rank", "likelihood"], **settings
    )
    assert cli("panel", run.path, run.path / "takes.csv", "--out", project / "twice")[0] == 2
    assert cli("panel", run.path, "--no-bayes", "--out", run.path / "panel")[0] == 0
    assert cli("figures", run.path, "--format", "svg", "--out", run.path / "export")[0] == 0
    assert files_that_name(tmp_path, run.path) == []
    assert (set(run.takes.model), run.results["judges"].judge.tolist()) == (
        {"llasa:finetune"},
        ["a/judge", "b/judge"],
    )

    moved = project.rename(tmp_path / "moved") / "run"
    assert mi.Run(moved).summary == json.loads((moved / "results" / "summary.json").read_text())
    assert len(mi.run(moved, seeds=[0, 1], analyses=["behavior"]).takes) == 8
    (tmp_path / "far").mkdir()
    alone = moved.rename(tmp_path / "far" / "run")
    assert len(mi.run(alone, seeds=[0, 1, 2]).takes) == 12
    assert files_that_name(tmp_path, alone) == []


def test_a_checkpoint_in_the_home_folder_is_not_spelt_out_from_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "alice"))
    model = f"text:{tiny.save_text_model('llama', home / 'secret' / 'm')}"
    run = mi.run(
        model=model, out=tmp_path / "scratch", seeds=[0], templates=["t1"], counts=[2], analyses=["rank"]
    )
    assert files_that_name("alice", run.path) == files_that_name("secret", run.path) == []
    with monkeypatch.context() as someone_else:
        someone_else.setenv("XDG_CACHE_HOME", str(tmp_path / "their cache"))
        (theirs := mi.Workspace(run.path)).adopt(theirs.plan)
    assert mi.Run(run.path).model.name == model


def test_nor_does_one_reach_a_flow_folder(say, tiny_judge, tmp_path):
    recipe, models = write_flow_recipe(tmp_path, say), [tmp_path / "out" / x / "model" for x in "ab"]
    shutil.copytree(mi.train_flow(recipe, models[0], "cpu", updates=2), models[1])
    common = {"sentences": tmp_path / "train.csv", "limit": 1, "judge": tiny_judge}
    scores = mi.evaluate_flow(models, out=tmp_path / "out" / "scores", steps=1, seeds=0, **common)
    mi.diagnose_flow(models, out=tmp_path / "out" / "calls", removal=False, **common)
    assert set(scores.tables["flow_resources"].model) == {"a/model", "b/model"}
    assert files_that_name(tmp_path, tmp_path / "out") == files_that_name(tiny_judge, tmp_path / "out") == []


def test_a_macs_files_make_no_difference(few, copied, tmp_path, cli):
    for path in list(copied.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
        path.with_name(".DS_Store").write_bytes(b"\0")
    before = work_files(copied)
    assert mi.run(copied).summary == few.summary
    assert (work_files(copied), (copied / "outdated").exists()) == (before, False)
    assert_same_run(copied, few.path)
    for name, command in {"a": ["panel", copied], "b": ["synthesize", copied]}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / ".DS_Store").write_bytes(b"\0")
        assert cli(*command, "--out", tmp_path / name)[0] == 0


def test_nor_do_decomposed_accents_in_a_name(say, tiny_judge, tmp_path):
    (tmp_path / "mine.csv").write_text("template,text,target,counts\nété,It was {}.,very,2", encoding="utf-8")
    (tmp_path / "clips").mkdir()
    soundfile.write(
        tmp_path / "clips" / unicodedata.normalize("NFD", "wr_very_été_k02.wav"), say(["very"]), 16_000
    )
    assert mi.score(tmp_path / "clips", tiny_judge, tmp_path / "mine.csv").item_id.tolist() == [
        "wr_very_été_k02"
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("results/gaps.csv", b""),
        ("results/gaps.csv", b"\xff\xfe"),
        ("results/summary.json", b"[]"),
        ("study.json", b'{"format": "mechinterp-run", "format_version": 1}'),
    ],
)
def test_a_damaged_file_is_named_in_one_line(copied, cli, name, content):
    (copied / name).write_bytes(content)
    status, _, error = cli("report", copied)
    assert (status, f"{name} is damaged" in error.splitlines()[-1]) == (2, True)


@pytest.mark.parametrize("how", ["setting", "option"])
def test_the_study_file_and_the_command_line_turn_the_fast_paths_off(few, tmp_path, cli, monkeypatch, how):
    made, seen = making.repaired_batches, []
    monkeypatch.setattr(
        making, "repaired_batches", lambda *x, **how: seen.append(fast_paths_are_on()) or made(*x, **how)
    )
    study = write_study(tmp_path / "s.toml", FEW | {"fast_paths": how != "setting"})
    assert cli("run", study, "--out", tmp_path / "run", *["--no-fast-paths"] * (how == "option"))[0] == 0
    assert (seen, fast_paths_are_on()) == ([False], True)
    assert_same_run(tmp_path / "run", few.path)
    np.testing.assert_allclose(
        *(mi.Run(x).results["jacobian_windows"].q for x in (tmp_path / "run", few.path)), 0.01
    )
