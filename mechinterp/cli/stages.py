"""Commands that work on a run folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mechinterp.cli.options import Device, Judge

if TYPE_CHECKING:
    from mechinterp.study.run import Run

Study = Annotated[Path | None, Argument(help="A study file, or a run folder to resume.")]
Folder = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Model = Annotated[
    str | None,
    Option(help="demo, demo-twin, llasa-1b, llasa-3b, llasa-8b, or llasa: or text: and a Hub id or folder."),
]
Out = Annotated[Path | None, Option(help="The run folder. By default, one under artifacts/.")]


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _open(folder: Path) -> "Run":
    from mechinterp.study.run import Run

    opened = Run(folder)
    opened.folder.require_ours_and_writable()
    return opened


def _print_summary(opened: "Run") -> None:
    from mechinterp.report.terminal import run_text

    print(run_text(opened.summary, opened.results))


def run(
    study: Study = None,
    model: Model = None,
    out: Out = None,
    judge: Judge = None,
    device: Device = None,
) -> None:
    """Run every stage, then write the report. Run it again to resume.

    With no arguments, this is a quick study of the bundled demo model.
    """
    from mechinterp.study import pipeline

    finished = pipeline.run(study, out, **_given(model=model, judge=judge, device=device))
    _print_summary(finished)
    print(f"\nReport: {finished.folder.report_path}")


def synthesize(
    study: Study = None,
    model: Model = None,
    out: Out = None,
    judge: Judge = None,
    device: Device = None,
) -> None:
    """Generate and voice the takes that a run lacks."""
    from mechinterp.study import pipeline

    opened = pipeline.prepare(study, out, **_given(model=model, judge=judge, device=device))
    from mechinterp.study import synthesis

    synthesis.synthesize(opened)
    print(opened.path)


def judge(folder: Folder, judge: Judge = None) -> None:
    """Count the words in a run's audio, and write takes.csv. --judge adds a judge to compare."""
    opened = _open(folder)
    from mechinterp.study import judging

    judging.judge(opened, judge)
    print(opened.path / "takes.csv")


def capture(folder: Folder) -> None:
    """Store a run's teacher-forced hidden states and attention."""
    opened = _open(folder)
    from mechinterp.study import capturing

    capturing.capture(opened)
    print(opened.path / "states")


def analyze(folder: Folder) -> None:
    """Compute a run's analyses into results/."""
    opened = _open(folder)
    from mechinterp.study import analysing

    analysing.analyze(opened)
    _print_summary(opened)


def patch(
    study: Annotated[Path, Argument(metavar="RUN", help="A run folder, or a study file.")], out: Out = None
) -> None:
    """Patch the count coordinate, after a positive control, and give a verdict."""
    from mechinterp.study import pipeline

    opened = pipeline.prepare(study, out)
    from mechinterp.report.terminal import patching_text
    from mechinterp.study import patching

    print(patching_text(patching.patch_counts(opened)))
    print(f"\nReport: {pipeline.report(opened)}")


def report(folder: Folder) -> None:
    """Write a run's report.html and figures/."""
    from mechinterp.study import pipeline

    print(pipeline.report(_open(folder)))
