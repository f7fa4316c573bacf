"""The manual's code and commands, run as written in one folder. Only the amount of work is cut."""

import re
import shlex
import shutil
import string
from pathlib import Path

import pytest
import soundfile
import typer

import mechinterp as mi
from mechinterp import registered
from mechinterp.backbones import registry
from mechinterp.cli.app import app
from mechinterp.flow.settings import Architecture, Training
from mechinterp.flow.training import recipe
from mechinterp.judge import SMALL_JUDGE
from mechinterp.runs import pipeline
from mechinterp.runs.settings import Study
from tests import released, tiny
from tests.runs import write_flow_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a large download or a cluster, or repeat a slow command that another test runs.
ONLY_PARSED = re.compile(r"llasa-[18]b|audit|explain|all-experiments|--list|--data")
NARROW = {
    "templates": ["t3"],
    "counts": [8],
    "q_cells": "headline",
    "judge": SMALL_JUDGE,
    "device": "cpu",
    "patching": {"templates": ["t1", "t3"], "counts": [4], "seeds": [0], "doses": [1], "layers": [1]},
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def desk(tmp_path_factory, say):
    """What the pages take a reader to have."""
    folder = tmp_path_factory.mktemp("desk")
    shutil.copytree(ROOT / "capture", folder / "capture")
    (folder / "mine.toml").write_text(blocks(ROOT / "docs/tutorial.md", "toml")[0])
    tiny.save_llasa(folder / "my-finetune")
    shutil.copy(released.save_voice(folder), folder / "me.wav")
    (folder / "clips").mkdir()
    for item in mi.items(families=["word_rep"], counts=[2]):
        soundfile.write(folder / "clips" / f"{item.id}.wav", say([item.target] * 2), 16_000)
    (folder / "recipes").mkdir()
    small = write_flow_recipe(folder / "recipes", say)
    small.with_name("small.toml").write_text(small.read_text().replace("train.csv", recipe.GENERATED))
    shutil.copy(recipe.BUNDLED / "paper.toml", small.parent)
    return folder


@pytest.fixture
def narrowed(desk, monkeypatch):
    resolved = pipeline.resolved

    def narrow(*arguments):
        study, out = resolved(*arguments)
        if out.name == "two-takes":  # which the page goes on to use by name
            return study.updated(device="cpu"), out
        random = {"budget_s": 0.5} if "my-finetune" in study.model else {}
        return study.updated(**NARROW | random | ({"templates": ["c1"]} if study.stimuli else {})), out

    def generated(folder):
        shutil.copytree(desk / "recipes", folder, dirs_exist_ok=True)
        with (folder / "train.csv").open("a") as manifest:  # so that it learns every letter
            manifest.write(f"very.flac,{string.ascii_lowercase}\n")
        (folder / "test.csv").write_text("audio,text\nvery.flac,very\nbig.flac,big\n")

    monkeypatch.chdir(desk)
    monkeypatch.setattr(pipeline, "resolved", narrow)
    monkeypatch.setattr(recipe, "BUNDLED", desk / "recipes")
    monkeypatch.setattr("mechinterp.flow.training.generated.write_generated", generated)
    monkeypatch.setattr("mechinterp.backbones.protocol.Model.default_judge", SMALL_JUDGE)
    monkeypatch.setattr("mechinterp.tools.score.DEFAULT_JUDGE", SMALL_JUDGE)


def run_page(page, cli):
    names = {"__name__": "page"}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, names)
            continue
        for line in code.splitlines():
            if not line.startswith("mechinterp") or ONLY_PARSED.search(line):
                continue
            command, _, target = line.partition("#")[0].partition(">")
            status, out, error = cli(*shlex.split(command)[1:])
            assert status == ("doctor" in command), (line, error)  # a random model says nothing intelligible
            for name in (target.strip(), "last-release.csv") if target else ():
                Path(name).write_text(out)
    return names


@pytest.mark.parametrize(
    "page", sorted(PAGES, key=lambda page: page.stem != "tutorial"), ids=lambda p: p.stem
)
def test_the_page_runs(page, narrowed, cli):
    if page.stem != "tutorial" and not Path("artifacts/demo").exists():
        mi.run()
    run_page(page, cli)


def test_the_worked_family_conforms_and_runs_a_study_by_its_entry_point(narrowed, cli, monkeypatch):
    names = run_page(ROOT / "docs/adding-a-family.md", cli)
    assert names["checks"].passed.tolist() == [True] * 7 + [False]
    monkeypatch.setitem(globals(), "Bytes", names["Bytes"])
    monkeypatch.setattr(
        registered, "_outside", lambda group: {"bytes": f"{__name__}:Bytes"} if group == "backbones" else {}
    )
    run = mi.run(model="bytes:./bytes", seeds=[0], analyses=["behavior", "rank"], budget_s=1)
    with mi.open_states(run.path) as states:
        assert [states[take].hidden.shape[1] for take in run.takes.take_id] == run.takes.frames.tolist()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_options_scripts_and_links_exist(page):
    text = page.read_text()
    for line in re.findall(
        r"(?:^|`|-m )mechinterp ([a-z][^`#>\n]*)(?=`| +#| +>|$)",
        "\n".join([*blocks(page, "sh"), *re.findall(r"`mechinterp [^`]*`", text)]),
        re.MULTILINE,
    ):
        command, words = typer.main.get_command(app), shlex.split(line)
        while hasattr(command, "commands") and words:
            command = command.commands[words.pop(0)]
        options = {name for option in command.params for name in option.opts + option.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= options, line
    for path in re.findall(r"\b(?:analyses|capture|tests)/[\w/.-]+\.(?:py|toml|sh)", text):
        assert (ROOT / path).exists(), path
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("study-file", [*Study.model_fields, "patching"]),
        ("flow", [*Architecture.model_fields, *Training.model_fields]),
        ("figures", mi.figures.__all__),
        ("models", [*registry.PRESETS, *registry.ADAPTERS]),
    ],
)
def test_every_name_is_documented(page, names):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
