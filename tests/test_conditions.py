"""Sampling, edits and repairs go one way, from a request to a scored row with a gap of its own."""

import numpy as np
import pytest

import mechinterp as mi
from mechinterp.engine.control import opening_with
from mechinterp.engine.decode import Job
from mechinterp.engine.scheduling import generate_batches
from mechinterp.runs import run as reading
from tests import counter
from tests.runs import work_files

COUNTER = {
    "model": "counter:used",
    "seeds": [0],
    "counts": [8],
    "templates": ["t1", "t3", "t4"],
    "analyses": ["behavior"],
}
pytestmark = pytest.mark.usefixtures("counter_family")


def times(factor):
    return mi.steer(1, range(counter.FRAMES), np.log2(factor) * np.eye(counter.WIDTH)[counter.COUNT])


def medians(run):
    return run.takes.query("family == 'word_rep'").groupby("condition")["count"].median().to_dict()


def test_each_kind_of_condition_reaches_the_table_and_the_report_unpooled(tmp_path):
    def repaired(item, seed):
        return opening_with(np.array([[item.k, counter.TEMPLATES.index(item.template)]] * counter.FRAMES))

    conditions = [
        "greedy",
        mi.Condition("Doubled", edits=times(2), sampling={"temperature": 0}),
        mi.Condition("by item", edits=lambda item, seed: times(3 if item.template == "t1" else 0.5)),
        mi.Condition("mended", edits=times(2), repair=repaired),
    ]
    run = mi.run(out=tmp_path, conditions=conditions, **COUNTER)
    assert medians(run) == {"": 8, "greedy": 8, "Doubled": 16, "by item": 4, "mended": 8}
    assert run.takes.set_index("take_id")["count"]["wr_very_t1_k08_s0@by item"] == pytest.approx(24, abs=1)
    gaps = run.results["decoding"].set_index("condition")
    assert gaps.repeated_exact[["greedy", "Doubled", "mended"]].tolist() == [3, 0, 3]
    assert (run.summary["behavior"]["repeated_n"], set(gaps.repeated_n)) == (3, {3})
    assert "Doubled: " in (tmp_path / "report.html").read_text()
    assert mi.score(tmp_path / "takes.csv").condition.equals(run.takes.condition)


def test_a_condition_that_is_given_again_is_made_again_and_otherwise_kept(tmp_path):
    for factor in (2, 4):
        run = mi.run(
            out=tmp_path, conditions=mi.Condition("mine", {"temperature": 0}, times(factor)), **COUNTER
        )
        assert medians(run)["mine"] == pytest.approx(8 * factor, abs=1)
    before = work_files(tmp_path)
    assert medians(mi.run(tmp_path, analyses=["behavior", "rank"])) == medians(run)
    assert before.items() <= work_files(tmp_path).items()
    with pytest.raises(mi.UserError, match="'mine' was made in Python, and lacks 6 takes"):
        mi.run(tmp_path, seeds=[0, 1])
    assert set(mi.run(tmp_path, conditions=[]).takes.condition) == {""}


def test_an_edit_that_no_take_reaches_is_not_a_null(tmp_path):
    late = mi.Condition(
        "late", mi.Sampling(temperature=0), mi.steer(1, range(900, 999), np.ones(counter.WIDTH))
    )
    run = mi.run(out=tmp_path, conditions=[late, mi.Condition("early", edits=times(2))], **COUNTER)
    rows = run.results["decoding"].set_index("condition")
    assert rows.repeated_unreached.to_dict() == {"as shipped": 0, "early": 0, "late": 1}
    assert rows.verdict["late"] == "uninformative: most repeated takes ended before the edit"
    assert mi.score(tmp_path / "takes.csv").unreached.equals(run.takes.condition == "late")


@pytest.mark.parametrize(("start", "factor", "unreached"), [(7, 1, False), (8, 1, True), (5, np.inf, False)])
def test_a_take_is_unreached_only_if_its_edit_never_ran(demo, start, factor, unreached):
    ran = []
    edit = mi.Edit(1, range(start, 20), lambda states, _: ran.append(1) or states * factor)
    (batch,) = generate_batches(demo, [Job("t", "The dog was very big.", 0, 8)], demo.sampling, [edit])
    assert batch[0].unreached == unreached == (not ran)


@pytest.mark.parametrize(
    ("given", "message"), [({"sampling": times(2)}, "edits="), ({"repair": 3}, "function")]
)
def test_a_condition_names_a_misplaced_argument(given, message):
    with pytest.raises(mi.UserError, match=message):
        mi.Condition("x", **given)


def test_a_study_file_knocks_heads_out_as_python_does(demo, tiny_judge, tmp_path):
    settings = {"model": "demo", "judge": tiny_judge, "budget_s": 4, "templates": ["t1"], "counts": [2]}
    run = mi.run(out=tmp_path, conditions=["knock-out=3.0+3.2+3.3"], **COUNTER | settings)
    made, edit = run.generated_takes(), mi.knock_out(3, range(50), [0, 2, 3])
    ours, plain = made["wr_very_t1_k02_s0@knock-out=3.0+3.2+3.3"], made["wr_very_t1_k02_s0"]
    theirs = mi.generate(demo, ours.text, max_frames=50, edits=[edit])[0]
    assert ours.frames.tolist() == theirs.frames.tolist() != plain.frames.tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"conditions": ["knock-out=9.0"]}, "Layer 9 is out of range"),
        ({"conditions": ["knock-out=1.7"]}, "Heads must be from 0 to 1"),
        ({"conditions": ["knockout=1.0"]}, "Did you mean 'knock-out=BLOCK.HEAD'"),
        ({"conditions": [mi.Condition("../x")]}, "name is up to 48"),
        ({"conditions": ["greedy", mi.Condition("Greedy")]}, "same name"),
        ({"conditions": [mi.Condition("x", {"temp": 1})]}, "Unknown setting 'temp'"),
        ({"conditions": [mi.Condition("x", edits=mi.Edit(1, range(2), max, take=0))]}, "names a take"),
        ({"conditions": [mi.Condition("x")], "shard": "1/2"}, "runs in one process"),
    ],
)
def test_a_bad_condition_is_named_before_any_work(tmp_path, settings, message):
    with pytest.raises(mi.UserError, match=message):
        mi.run(out=tmp_path / "run", **COUNTER | settings)
    assert not (tmp_path / "run").exists()


def test_reading_a_run_writes_nothing_loads_no_model_and_scores_once(tmp_path, monkeypatch):
    mi.run(out=tmp_path, **COUNTER)
    calls, score, load = [], reading.score_takes, reading.load_model
    monkeypatch.setattr(reading, "score_takes", lambda *x: calls.append("score") or score(*x))
    monkeypatch.setattr(reading, "load_model", lambda study: calls.append("load") or load(study))
    files, run = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}, mi.Run(tmp_path)
    for _ in range(2):
        run.takes.pop("count")  # which must not reach the next reading
        assert len(run.copies) == run.takes["count"].sum() and run.results and run.summary
    assert (calls, {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}) == (["score"], files)
    assert (run.model is run.model, calls) == (True, ["score", "load"])
