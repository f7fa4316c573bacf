import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image
from playwright.sync_api import sync_playwright

import mechinterp as mi
from mechinterp.analysis.result import Result
from mechinterp.report.page import report_page
from mechinterp.report.style import ARM_STYLES, WIDTHS, as_image
from mechinterp.runs import making
from mechinterp.runs.stages.report import published_for
from mechinterp.runs.stages.synthesize import synthesize
from mechinterp.runs.stages.take_browser import browsable_takes
from mechinterp.store.tables import as_csv
from tests import synthetic
from tests.runs import QUIET_CHROMIUM

HOSTILE = "</script><script>window.hacked=1</script><img src=x onerror=window.hacked=1>"
ODD_NAME = "_my_model 50% $x^$"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("no chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET_CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens a file. Any console error, or request that leaves the disk, fails the test."""
    page, faults = browser.new_page(), []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url)
    )
    yield lambda path: page.goto(path.as_uri()) and page
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def panel_csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("panel") / "takes.csv"
    path.write_text(as_csv(synthetic.published_panel().replace({"model": {"xtts": ODD_NAME}})))
    return path


def test_the_browser_filters_plays_and_marks_each_copy(finished, visit):
    page, takes = visit(finished.folder.report_path), finished.takes.set_index("take_id")
    assert page.inner_text(".lead").startswith(finished.summary["behavior"]["verdict"].capitalize())
    assert page.inner_text("#shown") == "1 to 10 of 24 takes"
    page.select_option("[name=arm]", "repeated")
    page.select_option("[name=k]", "16")
    assert page.locator("#list tbody button").all_inner_texts() == list(
        takes.query("family == 'word_rep' and k == 16").index
    )
    page.click("#list >> text=wr_far_t3_k16_s0")
    for card, take_id in zip(
        page.locator(".take").all(), ("wr_far_t3_k16_s0", "ct_far_t3_k16_s0"), strict=True
    ):
        assert card.locator(".copy").count() == takes["count"][take_id]
        audio = card.locator("audio").element_handle()
        audio.evaluate("audio => audio.play()")
        page.wait_for_function("audio => audio.currentTime > 0.05", arg=audio)
        assert audio.evaluate("audio => audio.duration") == pytest.approx(takes.duration_s[take_id], abs=0.01)
        assert card.locator(".attention img").evaluate("image => image.naturalWidth") == takes.frames[take_id]
    page.select_option("[name=arm]", "")
    page.select_option("[name=outcome]", "exact")
    assert page.locator("#list tbody tr").count() == takes.query("k == 16").exact.sum() < 6
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_repair_is_shown_before_and_after_and_its_clips_can_be_made_again(tmp_path, visit, monkeypatch):
    heard, hear = [], making.hear
    monkeypatch.setattr(making, "hear", lambda *given: heard.append(given) or hear(*given))
    narrow = {"templates": ["t3"], "counts": [8], "analyses": ["behavior"]}
    run, plain = mi.run(out=tmp_path, conditions=["repair=split"], **narrow), "wr_far_t3_k08_s0"
    takes = run.takes.set_index(["family", "condition"]).sort_index()
    assert takes.repair.tolist() == ["", "", "", "split"]
    assert (takes.exact.tolist(), len(heard)) == ([True, True, False, True], 3)  # the control's clip once
    assert run.results["repair"][["mended", "spoilt"]].to_numpy().tolist() == [[0, 0], [1, 0]]

    page, titles = (
        visit(run.folder.report_path),
        [f"repeated: {takes['count'].iloc[2]}", "repeated, repair=split: 8"],
    )
    page.click(f"#list >> text={plain}@repair=split")
    for place in ("#repair", "#pair"):
        assert [x.partition(" heard")[0] for x in page.locator(f"{place} h3").all_inner_texts()] == titles
    page.wait_for_function("document.querySelectorAll('#repair audio')[1].duration > 5")

    was = (clip := run.folder.clip(f"{plain}@repair=split")).read_bytes()
    clip.unlink()
    synthesize(mi.Workspace(tmp_path))
    assert clip.read_bytes() == was


def test_a_stimulus_with_a_script_stays_text(checkpoints, tmp_path, visit):
    (tmp_path / "mine.csv").write_text(f"template,text,target,counts\nu,{HOSTILE} {{}} big.,very,2")
    run = mi.run(
        out=tmp_path / "run",
        model=checkpoints["llama"],
        name=HOSTILE,
        stimuli=str(tmp_path / "mine.csv"),
        analyses=["behavior"],
    )
    page = visit(run.folder.report_path)
    assert f"Text: {HOSTILE} very very big." in page.inner_text(".take")
    assert page.inner_text("h1") == page.title() == f"Does {HOSTILE} lose count?"
    assert page.evaluate("window.hacked") is None


def test_with_5000_takes_the_page_holds_only_what_is_shown(finished, tmp_path, visit):
    folder, takes = shutil.copytree(finished.path, tmp_path / "run"), browsable_takes(finished)
    many = [takes[i % 24] | {"id": f"take {i}"} for i in range(5000)]
    (folder / "report.html").write_text(report_page("Many", Result(), [], {}, takes=many)[0])
    page = visit(folder / "report.html")
    page.click("#next")
    assert page.inner_text("#shown") == "11 to 20 of 5000 takes"
    assert page.locator("*").count() < 400


def test_a_partial_run_says_what_is_missing(finished, tmp_path, cli, visit):
    folder = shutil.copytree(finished.path, tmp_path / "run")
    assert visit(folder / "report.html").locator("#missing").count() == 0
    mi.prepare(folder, seeds=[0, 1], analyses=["behavior", "rank", "patching"])
    assert cli("report", folder)[0] == 0
    page = visit(folder / "report.html")
    for line in (
        "24 of 48 takes are not synthesised",
        "not judged",
        "not captured",
        "No results yet for: Counting, Effective rank, Patching",
        "settings have changed",
    ):
        assert line in page.inner_text("#missing")
    assert page.inner_text("#shown").endswith("of 24 takes")


def test_a_checkpoint_of_the_paper_is_shown_beside_its_published_figures(finished):
    assert published_for({finished: finished.result})[0].empty
    settings = finished.study.model_copy(update={"model": "llasa:HKUSTAudio/Llasa-1B"})
    renamed = mi.Run(finished.path, finished.plan.but(settings=settings))
    table, credit = published_for({renamed: finished.result})
    assert table.set_index("quantity").loc["gap"].tolist() == [
        "llasa-1b",
        "78.1",
        finished.summary["behavior"]["paper_gap"],
    ]
    assert "Repetition, Not Length" in report_page("", Result(), [], {}, published=(table, credit))[0]


def test_the_published_gaps_follow_from_the_published_cells():
    table = (
        pd.read_csv("artifacts/published/counting.csv")
        .pivot(index="model", columns="quantity", values="value")
        .drop("vits")
    )
    rates = table[["exact controls", "exact repeated takes"]].map(
        lambda cell: np.divide(*map(int, cell.split("/")))
    )
    np.testing.assert_allclose(
        100 * (rates.iloc[:, 0] - rates.iloc[:, 1]), table.gap.astype(float), atol=0.06
    )


def test_a_panel_has_a_report(panel_csv, tmp_path, cli, visit):
    assert cli("panel", panel_csv, "--no-bayes", "--out", tmp_path)[0] == 0
    page = visit(tmp_path / "report.html")
    assert re.match(r"Loses count on repeated text.*76\.\d points \[", page.inner_text(".lead"))
    assert (page.locator("figure").count(), ODD_NAME in page.inner_text("#panel")) == (4, True)


def test_export_writes_each_format_at_each_width_with_its_table(finished, panel_csv, tmp_path, cli):
    formats = ["--format", "pdf", "--format", "SVG,png"]
    assert cli("figures", panel_csv, *formats, "--out", tmp_path)[0] == 0
    for width, inches in WIDTHS.items():
        assert Image.open(tmp_path / f"forest-{width}.png").width == pytest.approx(300 * inches, abs=1)
        pdf = (tmp_path / f"forest-{width}.pdf").read_bytes()
        assert (b"/FontFile2" in pdf, b"/Type3" in pdf) == (True, False)
        assert "<text" not in (tmp_path / f"forest-{width}.svg").read_text()
    assert pd.read_csv(tmp_path / "forest.csv").set_index("model").gap[ODD_NAME] == pytest.approx(
        71.1, abs=0.05
    )
    assert (
        r"\_my\_model 50\% \$x\textasciicircum{}\$" in (tmp_path / "tables" / "checkpoints.tex").read_text()
    )
    assert r"| \_my\_model 50% \$x^\$ |" in (tmp_path / "tables" / "checkpoints.md").read_text()

    (tmp_path / "q_cells.csv").write_text("mine")
    assert "Will not overwrite" in cli("figures", finished.path, "--width", "column", "--out", tmp_path)[2]
    (tmp_path / "q_cells.csv").rename(tmp_path / "mine.csv")
    (tmp_path / "forest-page.svg").write_text("edited")
    mi.export_figures(finished, tmp_path, "svg", "column")
    assert len([*tmp_path.glob("forest*"), *tmp_path.glob("mine*")]) == 2 * 3 + 1 + 1
    assert (tmp_path / "forest-page.svg").read_text() == "edited"
    assert "from an export of other results" in cli("figures", finished.path, "--out", tmp_path)[2]
    assert "Did you mean 'pdf'" in cli("figures", finished.path, "--format", "pdff")[2]
    (other := tmp_path / "other.csv").write_text(as_csv(finished.takes.assign(model="other")))
    written = mi.export_figures([finished, other], tmp_path / "both", "svg", "column")
    assert {
        tmp_path / "both" / finished.path.name / "q_cells-column.svg",
        tmp_path / "both/panel/forest.csv",
    } <= set(written)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no LaTeX")
def test_latex_compiles_whatever_the_cells_hold(tmp_path):
    table = pd.DataFrame({"a_b": ["[x] ~^\\", "* <|> ≥ #&{}", ODD_NAME], "n": [1.5, 2, 3]})
    (tmp_path / "t.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{mi.as_latex(table)}\end{{document}}"
    )
    assert (
        subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True).returncode
        == 0
    )


def test_no_label_is_cut_off_at_column_width_and_names_stay_text(finished, panel_csv):
    scores = pd.DataFrame({"model": ODD_NAME, "steps": [4, 32], "wer": 5.0, "wer_low": 4.0, "wer_high": 6.0})
    tables = (
        mi.figure_tables(finished)
        | mi.figure_tables(mi.panel(panel_csv, bayes=False))
        | {"wer_by_steps": scores}
    )
    for name, table in tables.items():
        figure = getattr(mi.figures, name)(table, width=WIDTHS["column"]).figure
        as_image(figure, "svg")  # $x^$ would not parse as mathematics
        figure.draw_without_rendering()
        box = figure.get_tightbbox()
        assert (box.min >= -0.01).all() and (box.max <= figure.get_size_inches() + 0.01).all(), name
        shown = {text.get_text().replace(r"\$", "$") for text in figure.findobj(Text)}
        assert (ODD_NAME in shown) == (name in ("forest", "wer_by_steps"))


def test_a_figure_draws_its_table_on_the_axes_given_in_the_arms_colours(finished):
    ax, rates = Figure().subplots(), finished.results["behavior"]
    assert mi.figures.exact_by_k(rates, ax) is ax
    for line, family in zip(ax.lines, ("word_rep", "control_word"), strict=True):
        assert line.get_ydata().tolist() == (100 * rates[rates.family == family].rate).tolist()
        assert line.get_color() == ARM_STYLES[line.get_label()]["color"]


def test_results_show_in_a_notebook(finished):
    shown = finished._repr_html_()
    assert finished.summary["rank"]["verdict"] in shown
    assert shown.count("<table") == len(
        json.loads((finished.path / "results/summary.json").read_text())["tables"]
    )
