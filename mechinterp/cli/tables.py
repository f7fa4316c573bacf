"""Commands that take and give tables, for any system's transcripts or audio."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import mechinterp as mi
from mechinterp.cli.options import Device, Json, Judge, Method, NoFastPaths, Sets, Stimuli, TablesOut
from mechinterp.judge import DEFAULT_JUDGE
from mechinterp.store.listing import is_litter
from mechinterp.store.tables import as_csv, rows_as_csv

if TYPE_CHECKING:
    from mechinterp.analysis.result import Result

_SOURCE = "A run folder, a CSV of transcripts or scores, or a folder of clips."


def stimuli(sets: Sets = None, stimuli: Stimuli = None) -> None:
    """Print the items as CSV, to feed to any text-to-speech system."""
    rows = ((i.id, i.family, i.template, i.k, i.expected, i.text) for i in mi.items(sets, stimuli))
    sys.stdout.write(rows_as_csv(["item_id", "family", "template", "k", "expected", "text"], rows))


def score(
    source: Annotated[
        Path,
        Argument(help="A CSV with item_id and transcript, or a folder of clips named after their items."),
    ],
    judge: Judge = None,
    stimuli: Stimuli = None,
    method: Annotated[str | None, Option(help="default, or paper. A run folder has its own.")] = None,
    device: Device = None,
    no_fast_paths: NoFastPaths = False,
) -> None:
    """Count another system's transcripts or audio, and print the takes as CSV."""
    sys.stdout.write(as_csv(mi.score(source, judge, stimuli, method, device)))


def gate(
    baseline: Annotated[Path, Argument(help=_SOURCE)],
    candidate: Annotated[Path, Argument(help=_SOURCE)],
    alpha: Annotated[float, Option(help="The chance of failing a candidate that is no worse.")] = 0.05,
    judge: Judge = None,
    stimuli: Stimuli = None,
    as_json: Json = False,
    no_fast_paths: NoFastPaths = False,
) -> None:
    """Exit with status 1 if the candidate counts worse than the baseline, beyond noise."""
    from mechinterp.report.terminal import gate_text
    from mechinterp.store import run_folder

    table = mi.gate(baseline, candidate, alpha, judge, stimuli)
    print(run_folder.as_json({"worse": table.worse.any(), "tests": table}) if as_json else gate_text(table))
    raise typer.Exit(int(table.worse.any()))


def _require_empty(out: Path | None) -> None:
    if out and out.exists() and (not out.is_dir() or not all(map(is_litter, out.iterdir()))):
        raise mi.UserError(f"{out} is not an empty folder. Choose another --out.")


def _print(result: "Result", text: str, as_json: bool) -> None:
    from mechinterp.store import run_folder

    print(run_folder.as_json(result.summary | {"tables": result.tables}) if as_json else text)


def panel(
    sources: Annotated[list[Path], Argument(metavar="RUN_OR_CSV...", help=_SOURCE)],
    method: Method = "default",
    bayes: Annotated[bool, Option(help="Fit the hierarchical model, if NumPyro is installed.")] = True,
    judge: Judge = None,
    stimuli: Stimuli = None,
    audit: Annotated[
        Path | None,
        Option(help="The vocabulary.csv of an audit; its unheard words' templates are left out."),
    ] = None,
    as_json: Json = False,
    out: TablesOut = None,
    no_fast_paths: NoFastPaths = False,
) -> None:
    """Statistics across checkpoints."""
    from mechinterp.tools.panel import panel_text, write_panel

    _require_empty(out)
    result = mi.panel(sources, method, bayes, judge, stimuli, audit)
    _print(result, panel_text(result), as_json)
    if out:
        write_panel(out, result, sources, method)


def audit(
    judge: Judge = DEFAULT_JUDGE,
    voice: Annotated[
        list[str] | None,
        Option(help="A Piper voice (en_US-john-medium by default). Repeat for more."),
    ] = None,
    clips: Annotated[
        Path | None, Option(help="Your own one-word clips, named like very.wav, in place of Piper.")
    ] = None,
    count: Annotated[
        list[int] | None,
        Option(help="Copies to join (2, 4, 8, 16 and 32 by default). Repeat for more."),
    ] = None,
    sets: Sets = None,
    stimuli: Stimuli = None,
    device: Device = None,
    as_json: Json = False,
    out: TablesOut = None,
    no_fast_paths: NoFastPaths = False,
) -> None:
    """Measure how well a judge counts, and which words it hears, on audio of known count."""
    from mechinterp.report.terminal import audit_text
    from mechinterp.tools.audit import COUNTS, SECTIONS, VOICES

    _require_empty(out)
    result = mi.audit(judge or DEFAULT_JUDGE, voice or VOICES, clips, sets, stimuli, count or COUNTS, device)
    _print(result, audit_text(result), as_json)
    if out:
        from mechinterp.report.folder import write_results
        from mechinterp.store.places import label

        speech = ", ".join(map(label, [clips] if clips else voice or VOICES))
        write_results(
            out, f"How well does {label(judge or DEFAULT_JUDGE)} count?", result, SECTIONS, {"Speech": speech}
        )
