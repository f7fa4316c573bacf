"""A package that adds an experiment and a stimulus set, found as an installed one would be."""

import io
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest

import mechinterp as mi
from mechinterp import registered, stimuli
from mechinterp.runs import experiment
from tests.runs import write_study

PACKAGE = Path(__file__).parent / "example_package"


def forget_entry_points():
    for cached in (registered._outside, stimuli.set_called, stimuli.items_of):
        cached.cache_clear()


@contextmanager
def installed(site):
    shutil.copytree(PACKAGE, site, dirs_exist_ok=True)
    groups = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]["entry-points"]
    (about := site / "my_studies-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: my-studies\nVersion: 1\n")
    lines = (
        f"[{group}]\n{name} = {path}\n" for group, named in groups.items() for name, path in named.items()
    )
    (about / "entry_points.txt").write_text("".join(lines))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(site)
            forget_entry_points()
            yield
    finally:
        forget_entry_points()


def test_they_reach_the_settings_the_stages_the_report_the_export_and_the_panel(checkpoints, tmp_path, cli):
    settings = {
        "model": checkpoints["llama"],
        "seeds": [0],
        "sets": ["openings"],
        "conditions": ["penalty=2"],
    }
    study = write_study(
        tmp_path / "s.toml", settings | {"analyses": ["behavior", "rank", "pace"], "pace.min_k": 6}
    )
    with installed(tmp_path / "site"):
        assert len(pd.read_csv(io.StringIO(cli("stimuli", "--set", "openings")[1]))) == 12
        status, out, _ = cli("run", study, "--out", folder := tmp_path / "run")
        assert (status, "Pace: A copy takes" in out) == (0, True)
        run = mi.Run(folder)
        plain = run.takes.query("condition == '' and k == 6")
        assert run.results["pace"].pace.tolist() == (plain.groupby("family").frames.mean() / 6).tolist()
        assert (set(run.takes["set"]), len(run.takes), len(mi.open_states(folder))) == ({"openings"}, 24, 12)
        assert run.summary["behavior"]["repeated_n"] == run.results["decoding"].repeated_n[1] == 3
        assert "A pace is not a count." in (folder / "report.html").read_text()
        assert tmp_path / "paper" / "pace_by_k-page.svg" in mi.export_figures(run, tmp_path / "paper", "svg")
        assert "Pace: Text:llama: a copy takes" in cli("panel", folder, "--no-bayes")[1]
        assert mi.score(folder / "takes.csv")["count"].equals(run.takes["count"])
        with pytest.raises(mi.UserError, match="Did you mean 'min_k'"):
            mi.prepare(folder, pace={"mink": 2})
        pace = run.results["pace"]
        other = mi.run(
            out=tmp_path / "other", **settings | {"name": "b", "analyses": ["behavior", "rank"]}, counts=[2]
        )
        assert "pace" not in other.study.model_dump()
        pooled = mi.panel([folder, other], bayes=False)
        assert (pooled.tables["inside"].model.tolist(), "b: a" in pooled.summary["pace"]["verdict"]) == (
            ["text:llama", "b"],
            False,
        )

    pd.testing.assert_frame_equal(mi.Run(folder).results["pace"], pace)
    assert cli("report", folder)[0] == 0
    assert "Install the package that adds it" in cli("analyze", folder)[2]

    shutil.copytree(folder, tmp_path / "without")
    assert (
        "pace"
        not in mi.run(
            tmp_path / "without", analyses=["behavior"], sets=["core"], counts=[2], templates=["t1"]
        ).summary
    )

    with installed(tmp_path / "again"), pytest.raises(mi.UserError, match=r"\(pace\) are of other settings"):
        _ = mi.prepare(folder, pace={"min_k": 2}).results


def test_the_registry_loads_no_slow_library():
    code = "import sys, mechinterp.runs.experiment as x; x.experiments(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "mechinterp.experiments.patching" in loaded
    assert not {"torch", "transformers", "matplotlib", "scipy.stats"} & set(loaded)


def test_the_manual_shows_that_package():
    page = (PACKAGE.parents[1] / "docs" / "extending.md").read_text()
    assert [path.name for path in PACKAGE.glob("*.py") if path.read_text() not in page] == []
    assert [
        name
        for name in (*mi.Experiment.__dataclass_fields__, *mi.StimulusSet.__dataclass_fields__)
        if f"`{name}`" not in page
    ] == []


def fails(work):
    raise mi.UserError("Out of luck.")


FAILING = mi.Experiment(fails, (mi.Section("failing", "Failing", ""),))
THIEF = mi.Experiment(lambda work: mi.Result({"gaps": work.takes}, {"verdict": "x"}), FAILING.sections)


@pytest.mark.parametrize(
    ("name", "message"), [("FAILING", "Out of luck"), ("THIEF", "'gaps', which is another's")]
)
def test_one_that_fails_costs_no_other_its_results(checkpoints, tmp_path, monkeypatch, name, message):
    monkeypatch.setitem(experiment.BUILT_IN, "mine", f"{__name__}:{name}")
    with pytest.raises(mi.UserError, match=message):
        mi.run(out=tmp_path, model=checkpoints["llama"], seeds=[0], counts=[6], analyses=["behavior", "mine"])
    assert "gap" in mi.Run(tmp_path).results["gaps"]


def test_no_two_figures_share_a_name():
    from mechinterp.tools.export import every_section

    assert len({plot.draw for x in every_section() for plot in x.plots}) + 1 == len(mi.figures.__all__)
