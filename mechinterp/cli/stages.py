"""Commands that work on a run folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mechinterp.cli.options import MODEL_HELP, Device, Judge, NoFastPaths, Voice, VoiceText, given

if TYPE_CHECKING:
    from mechinterp.runs.run import Run
    from mechinterp.runs.workspace import Workspace

Study = Annotated[Path | None, Argument(help="A study file, or a run folder to resume.")]
Folder = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Model = Annotated[str | None, Option(help=MODEL_HELP)]
Out = Annotated[Path | None, Option(help="The run folder. By default, one under artifacts/.")]


def _open(folder: Path) -> "Workspace":
    from mechinterp.runs.workspace import Workspace

    return Workspace(folder)


def _print_summary(opened: "Run") -> None:
    from mechinterp.report.terminal import run_text
    from mechinterp.runs.experiment import sections

    print(run_text(opened.result, sections()))


def run(
    studies: Annotated[
        list[Path] | None, Argument(metavar="[STUDY]...", help="Study files, or run folders to resume.")
    ] = None,
    model: Model = None,
    out: Out = None,
    judge: Judge = None,
    device: Device = None,
    voice: Voice = None,
    voice_text: VoiceText = None,
    shard: Annotated[str | None, Option(help="I/N: do one of N parts, as a task of a job array.")] = None,
    executor: Annotated[str, Option(help="local, or ray to spread the work over a cluster.")] = "local",
    workers: Annotated[
        int | None, Option(help="For ray. By default, one a GPU, or else one a machine.")
    ] = None,
    no_fast_paths: NoFastPaths = False,
) -> None:
    """Run every stage, then write the report. Run it again to resume.

    With no arguments, this is a quick study of the bundled demo model.
    """
    from mechinterp.runs.executors import execute

    settings = given(model=model, judge=judge, device=device, voice=voice, voice_text=voice_text)
    for opened, finished in execute(
        [*studies] if studies else [None], out, executor, workers, shard, settings
    ):
        if finished:
            _print_summary(opened)
        print(f"\nReport: {opened.folder.report_path}" if finished else opened.path)


def synthesize(
    study: Study = None,
    model: Model = None,
    out: Out = None,
    judge: Judge = None,
    device: Device = None,
    voice: Voice = None,
    voice_text: VoiceText = None,
    no_fast_paths: NoFastPaths = False,
) -> None:
    """Generate and voice the takes that a run lacks."""
    from mechinterp.runs import pipeline

    opened = pipeline.workspace(
        study, out, **given(model=model, judge=judge, device=device, voice=voice, voice_text=voice_text)
    )
    from mechinterp.runs.stages.synthesize import synthesize as stage

    stage(opened)
    print(opened.path)


def judge(folder: Folder, judge: Judge = None, no_fast_paths: NoFastPaths = False) -> None:
    """Count the words in a run's audio, and write takes.csv. --judge adds a judge to compare."""
    opened = _open(folder)
    from mechinterp.runs.stages.judge import judge as stage

    stage(opened, judge)
    print(opened.path / "takes.csv")


def capture(folder: Folder, no_fast_paths: NoFastPaths = False) -> None:
    """Store a run's teacher-forced hidden states and attention."""
    opened = _open(folder)
    from mechinterp.runs.stages.capture import capture as stage

    stage(opened)
    print(opened.path / "states")


def analyze(folder: Folder, no_fast_paths: NoFastPaths = False) -> None:
    """Compute a run's analyses into results/."""
    opened = _open(folder)
    from mechinterp.runs.stages.analyze import analyze as stage

    stage(opened)
    _print_summary(opened)


def patch(
    study: Annotated[Path, Argument(metavar="RUN", help="A run folder, or a study file.")],
    out: Out = None,
    no_fast_paths: NoFastPaths = False,
) -> None:
    """Patch the count coordinate, after a positive control, and give a verdict."""
    from mechinterp.experiments.patching import patching_text
    from mechinterp.runs import pipeline
    from mechinterp.runs.stages.report import report

    with (work := pipeline.workspace(study, out)).working():
        print(patching_text(work.perform("patching")))
    print(f"\nReport: {report(work)}")


def explain(folder: Folder, no_fast_paths: NoFastPaths = False) -> None:
    """Find what carries the count in a judged run's model, and show it by moving it."""
    from mechinterp.experiments.circuit import circuit_text
    from mechinterp.runs.stages.report import report

    with (work := _open(folder)).working():
        print(circuit_text(work.perform("circuit")))
    print(f"\nReport: {report(work)}")


def report(folder: Folder) -> None:
    """Write a run's report.html and figures/, finished or not."""
    opened = _open(folder)
    from mechinterp.runs.stages.report import report as stage

    print(stage(opened))


def figures(
    sources: Annotated[
        list[Path],
        Argument(metavar="RUN...", help="Run folders, tables of takes, or the --out of another command."),
    ],
    out: Annotated[Path, Option(help="The folder to export into.")] = Path("artifacts/figures"),
    formats: Annotated[
        list[str] | None, Option("--format", help="pdf (the default), svg or png. Repeat for more.")
    ] = None,
    widths: Annotated[
        list[str] | None, Option("--width", help="column (3.3 in) or page (6.9 in). Both by default.")
    ] = None,
) -> None:
    """Export figures with the CSV behind each, and tables as LaTeX and Markdown."""
    from mechinterp.tools.export import export_figures

    print(*export_figures(sources, out, **given(formats=formats or None, widths=widths or None)), sep="\n")
