"""Commands that work on a run folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mechinterp.cli.options import MODEL_HELP, Device, Judge, NoFastPaths, Voice, VoiceText, given

if TYPE_CHECKING:
    from mechinterp.run.run import Run

Study = Annotated[Path | None, Argument(help="A study file, or a run folder to resume.")]
Folder = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Model = Annotated[str | None, Option(help=MODEL_HELP)]
Out = Annotated[Path | None, Option(help="The run folder. By default, one under artifacts/.")]


def _open(folder: Path) -> "Run":
    from mechinterp.run.run import Run

    opened = Run(folder)
    opened.folder.require_ours_and_writable()
    return opened


def _print_summary(opened: "Run") -> None:
    from mechinterp.report.terminal import run_text

    print(run_text(opened.summary, opened.results))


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
    from mechinterp.run import pipeline

    settings = given(model=model, judge=judge, device=device, voice=voice, voice_text=voice_text)
    for finished in pipeline.run_many(studies or [None], out, executor, workers, shard, **settings):
        if finished.shard:
            print(finished.path)
        else:
            _print_summary(finished)
            print(f"\nReport: {finished.folder.report_path}")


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
    from mechinterp.run import pipeline

    opened = pipeline.prepare(
        study, out, **given(model=model, judge=judge, device=device, voice=voice, voice_text=voice_text)
    )
    from mechinterp.run.stages import synthesize as synthesis

    synthesis.synthesize(opened)
    print(opened.path)


def judge(folder: Folder, judge: Judge = None, no_fast_paths: NoFastPaths = False) -> None:
    """Count the words in a run's audio, and write takes.csv. --judge adds a judge to compare."""
    opened = _open(folder)
    from mechinterp.run.stages import judge as judging

    judging.judge(opened, judge)
    print(opened.path / "takes.csv")


def capture(folder: Folder, no_fast_paths: NoFastPaths = False) -> None:
    """Store a run's teacher-forced hidden states and attention."""
    opened = _open(folder)
    from mechinterp.run.stages import capture as capturing

    capturing.capture(opened)
    print(opened.path / "states")


def analyze(folder: Folder, no_fast_paths: NoFastPaths = False) -> None:
    """Compute a run's analyses into results/."""
    opened = _open(folder)
    from mechinterp.run.stages import analyze as analysing

    analysing.analyze(opened)
    _print_summary(opened)


def patch(
    study: Annotated[Path, Argument(metavar="RUN", help="A run folder, or a study file.")],
    out: Out = None,
    no_fast_paths: NoFastPaths = False,
) -> None:
    """Patch the count coordinate, after a positive control, and give a verdict."""
    from mechinterp.run import pipeline

    opened = pipeline.prepare(study, out)
    from mechinterp.report.terminal import patching_text
    from mechinterp.experiments.patching import procedure as patching
    from mechinterp.run.stages import report as reporting

    print(patching_text(patching.patch_counts(opened)))
    print(f"\nReport: {reporting.report(opened)}")


def report(folder: Folder) -> None:
    """Write a run's report.html and figures/, finished or not."""
    opened = _open(folder)
    from mechinterp.run.stages import report as reporting

    print(reporting.report(opened))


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
