import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest

import mechinterp as mi
from mechinterp.judge import SMALL_JUDGE
from mechinterp.runs.settings import Study
from mechinterp.runs.stages import synthesize
from mechinterp.store.tables import as_csv
from tests import tiny
from tests.runs import SMALL, assert_same_run, work_files, write_study


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished.path, tmp_path / "run")


@pytest.fixture
def quick(checkpoints):
    """A study that needs no judge."""
    return {
        "model": checkpoints["llama"],
        "seeds": [0],
        "templates": ["t1", "t3"],
        "counts": [2, 3],
        "sampling": {"temperature": 1.0},
        "analyses": ["behavior", "rank"],
    }


def test_a_run_holds_everything_that_the_design_names(finished, demo):
    takes = pd.read_csv(finished.path / "takes.csv")
    named = "model architecture condition item_id family template k seed expected text "
    named += "transcript count count_a exact hit_cap duration_s"
    assert (list(takes.columns[:16]), len(takes)) == (named.split(), 24)
    assert len(list(finished.path.glob("audio/*.flac"))) == 24
    for name in ("behavior", "rank", "jacobian", "probe", "flatness"):
        assert (finished.path / "results" / f"{name}.csv").exists()
        assert finished.summary[name]["verdict"]
    study = json.loads((finished.path / "study.json").read_text())
    assert (study["format_version"], study["model"]["revision"]) == (1, demo.revision)
    with mi.open_states(finished.path) as states:
        assert states["wr_far_t3_k04_s0"].attention.shape == (
            4,
            4,
            takes.set_index("take_id").frames["wr_far_t3_k04_s0"],
            13,
        )
    page = finished.folder.report_path.read_text()
    assert page.count("<figure>") == len(list(finished.path.glob("figures/*.svg"))) >= 6
    assert "http" not in page


def test_the_judge_hears_what_the_tokens_hold_and_python_gives_the_same_takes(finished, demo):
    made, agree = finished.generated_takes(), 0
    for row in finished.takes.itertuples():
        agree += row.count == sum(
            word in row.units.split() for word in mi.true_words(demo, made[row.take_id])
        )
    assert agree >= 22
    assert np.array_equal(mi.generate(demo, row.text)[0].frames, made[row.take_id].frames)
    assert (
        finished.copies.groupby("take_id").size().to_dict()
        == finished.takes.set_index("take_id")["count"].to_dict()
    )


def test_takes_csv_scores_to_itself(finished):
    assert as_csv(mi.score(finished.path / "takes.csv")) == (finished.path / "takes.csv").read_text()


def test_running_again_does_only_new_work(copied):
    before = work_files(copied)
    mi.run(out=copied, **SMALL)
    assert work_files(copied) == before
    (copied / "audio" / "wr_far_t3_k02_s0.flac").unlink()
    grown = mi.run(copied, counts=[2, 3], analyses=["behavior"])
    after = work_files(copied)
    assert [path.name for path in before if after[path] != before[path]] == ["wr_far_t3_k02_s0.flac"]
    assert (len(grown.takes), len(list(copied.glob("audio/*"))), len(grown.made())) == (12, 30, 30)
    assert not (copied / "results" / "rank.csv").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "demo-twin"}, "model was 'demo' and is now 'demo-twin'; checkpoint revision"),
        ({"dtype": "bfloat16"}, "precision was 'float32' and is now 'bfloat16'"),
        ({"sampling": {"temperature": 0.5}}, "temperature was 0.8 and is now 0.5"),
        ({"method": "paper"}, "method was"),
        ({"budget_s": 5}, "budget"),
        ({"layers": [0]}, "layers was"),
    ],
)
def test_resuming_with_other_settings_is_refused_by_name(finished, change, message):
    before = finished.folder.study_path.read_bytes()
    with pytest.raises(mi.UserError, match=message):
        mi.run(out=finished.path, **SMALL | change)
    assert finished.folder.study_path.read_bytes() == before


def test_changed_weights_under_the_same_name_are_refused(quick, tmp_path, cli):
    settings = quick | {"model": f"text:{tiny.save_text_model('llama', tmp_path / 'm')}"}
    assert cli("synthesize", write_study(tmp_path / "s.toml", settings), "--out", tmp_path / "run")[0] == 0
    tiny.save_text_model("llama", tmp_path / "m", seed=1)
    for command in (["run", tmp_path / "s.toml", "--out"], ["capture"]):
        status, _, error = cli(*command, tmp_path / "run")
        assert (status, "revision" in error) == (2, True)


def test_the_stage_commands_equal_one_run_and_name_the_missing_stage(quick, tmp_path, cli):
    study, staged = write_study(tmp_path / "s.toml", quick), tmp_path / "staged"
    assert cli("synthesize", study, "--out", staged)[0] == 0
    assert "mechinterp capture" in cli("analyze", staged)[2]
    assert cli("report", staged)[0] == 0
    assert "takes are not captured" in (staged / "report.html").read_text()
    assert [cli(stage, staged)[0] for stage in ("judge", "capture", "analyze", "report")] == [0] * 4
    status, out, _ = cli("run", study, "--out", tmp_path / "whole")
    assert (status, "Exact at k" in out) == (0, True)
    assert_same_run(staged, tmp_path / "whole")
    assert (staged / "report.html").read_bytes() == (tmp_path / "whole" / "report.html").read_bytes()


def test_a_damaged_states_file_is_named_then_captured_again(finished, copied):
    path = next(copied.glob("states/*.h5"))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(mi.UserError, match=f"{path.name} is damaged"):
        mi.open_states(copied)
    mi.run(copied)
    assert_same_run(copied, finished.path)


def test_a_model_that_never_stops_is_budget_limited_and_counted(tmp_path):
    run = mi.run(
        out=tmp_path,
        **SMALL
        | {"counts": [6], "budget_s": 1, "analyses": ["behavior", "rank", "probe", "flatness", "jacobian"]},
    )
    assert run.takes.hit_cap.all()
    assert run.results["exclusions"].set_index("exclusion").repeated_removed["hit_cap"] == 3
    assert "ran out of budget: 6." in run.folder.report_path.read_text()
    assert {run.summary[name]["verdict"] for name in ("rank", "probe", "flatness", "jacobian")} == {
        "not estimated"
    }


def test_text_past_the_models_limit_is_flagged_and_never_scored(tmp_path):
    (tmp_path / "mine.csv").write_text("template,text,target,counts\nu,The dog was {} big.,very,2 200")
    run = mi.run(
        out=tmp_path / "run",
        model="demo",
        stimuli=str(tmp_path / "mine.csv"),
        seeds=[0],
        analyses=["behavior"],
    )
    assert (run.takes.item_id.tolist(), run.summary["past_limit"]) == (["wr_very_u_k02"], ["wr_very_u_k200"])


def test_audio_that_is_not_finite_is_judged_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(synthesize, "render", lambda model, take: np.full(16_000, np.nan))
    run = mi.run(out=tmp_path, **SMALL | {"counts": [6], "analyses": ["behavior"]})
    assert (set(run.takes.outcome), run.summary["behavior"]["degenerate"]) == ({"empty"}, 6)


def test_llasa_runs_end_to_end_by_the_papers_method(checkpoints, tmp_path):
    settings = {
        "model": checkpoints["llasa"],
        "judge": SMALL_JUDGE,
        "method": "paper",
        "budget_s": 2,
        "counts": [2, 6],
    }
    run = mi.run(out=tmp_path, **SMALL | settings | {"seeds": [0, 1]})
    assert (set(run.takes.architecture), run.takes.frames.max()) == ({"llasa"}, 100)
    with mi.open_states(tmp_path) as states:
        assert len(states) == 12
        assert states["wr_far_t3_k06_s0"].final.shape == states["wr_far_t3_k06_s0"].hidden.shape[1:]


def test_judges_side_by_side(tmp_path, cli):
    mi.run(out=tmp_path, **SMALL | {"templates": ["t1"], "counts": [6], "analyses": ["behavior"]})
    assert cli("judge", tmp_path, "--judge", "./nowhere")[0] == 2
    assert cli("judge", tmp_path, "--judge", "openai/whisper-tiny")[0] == cli("analyze", tmp_path)[0] == 0
    run = mi.Run(tmp_path)
    assert run.results["judges"].judge.tolist() == [SMALL_JUDGE, "openai/whisper-tiny"]
    assert set(run.takes.counted_by) == {"sound"}
    assert set(mi.score(tmp_path, "openai/whisper-tiny").counted_by) == {"transcript"}


def test_the_panel_pools_runs_and_their_states(finished, tmp_path):
    twin = mi.run(out=tmp_path, **SMALL | {"model": "demo-twin"})
    result = mi.panel([finished.path, twin])
    gaps = [run.summary["rank"]["gap"] for run in (finished, twin)]
    assert result.summary["capacity"]["mean"] == pytest.approx(np.mean(gaps))
    assert result.tables["inside"].repeated_q.notna().all()
    for name in ("retention", "late_minus_early"):
        own = np.array([run.summary["probe"]["control"][name] for run in (finished, twin)], float)
        np.testing.assert_array_equal(result.tables["inside"][f"control_{name}"], own)
    namesake = mi.run(twin.path, name="demo", analyses=["behavior"])
    apart = mi.panel([finished, namesake], bayes=False).tables["checkpoints"]
    assert apart.set_index("model").gap.to_dict() == {
        f"demo ({run.path.name})": run.summary["behavior"]["gap"] for run in (finished, namesake)
    }
    assert result.tables["checkpoints"].gap[0] == finished.summary["behavior"]["gap"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model = "demo"\nseed = [1]', "Unknown setting 'seed'. Did you mean 'seeds'?"),
        ("seeds = [1]", "'model' is required"),
        ('model = "demo"\nseeds = 3', "'seeds' cannot be 3"),
        ('model = "demo"\nanalyses = ["behaviour"]', "Did you mean 'behavior'?"),
        ('model = "demo"\ntemplates = ["t9"]', "No chosen item has template 't9'"),
        ('model = "demo"\nconditions = ["penalty=0"]', "repetition_penalty"),
        ('model = "demo"\nsampling = {temp = 1}', "Unknown setting 'temp'"),
        ('model = "demo"\nlayers = [4]', "Layer 4 is out of range"),
        ('model = "demo"\njudge = "./nowhere"', "Cannot load"),
        ('model = "dmeo"', "Did you mean 'demo'?"),
        ('model = "llasa:./nowhere"', "no folder"),
        ("model = demo", "not valid TOML"),
    ],
)
def test_a_mistake_is_one_line_and_status_2_before_any_work(cli, tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    status, out, error = cli("run", tmp_path / "s.toml", "--out", tmp_path / "run")
    assert (status, out, (tmp_path / "run").exists()) == (2, "", False)
    assert message in error.splitlines()[-1]


def test_folders_that_are_unwritable_foreign_or_newer_are_refused(cli, tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    assert "Cannot write to" in cli("run", "--out", tmp_path / "thesis.tex" / "run")[2]
    assert "holds other files" in cli("run", "--out", tmp_path)[2]
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    (tmp_path / "study.json").write_text('{"format": "mechinterp-run", "format_version": 99}')
    assert "Upgrade mechinterp" in cli("report", tmp_path)[2]


def test_a_study_file_as_people_type_it_and_its_paths(tmp_path):
    (tmp_path / "s.toml").write_text(
        '\ufeffModel = "llasa:./mine"\r\nSets = "Core"\r\nq-cells = "headline"\r\n', encoding="utf-8"
    )
    study = Study.read(tmp_path / "s.toml")
    assert (study.model, study.name, study.sets) == (f"llasa:{tmp_path}/mine", "llasa:./mine", ["core"])
