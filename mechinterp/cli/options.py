"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from mechinterp.switch import fast_paths

Judge = Annotated[
    str | None,
    Option(help="The recogniser: any transformers CTC model or Whisper, by Hub id or folder."),
]
Method = Annotated[str, Option(help="default, or paper for the published procedure.")]
Device = Annotated[str | None, Option(help="cpu or cuda. By default, CUDA when there is one.")]
Stimuli = Annotated[Path | None, Option(help="A CSV of your own carriers and sentences.")]
Sets = Annotated[
    list[str] | None,
    Option(
        "--set",
        help="core (the default), never-cycled, extension, period, shuffled, punctuation or fixed-length. "
        "Repeat for more.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print every result as JSON.")]
TablesOut = Annotated[
    Path | None, Option(help="Also write each table as CSV, and a report, into this new or empty folder.")
]
MODEL_HELP = "A preset (see mechinterp models), or family:hub-id-or-folder."
Voice = Annotated[Path | None, Option(help="A reference clip, for a model that clones a voice.")]
VoiceText = Annotated[str | None, Option(help="What is said in the reference clip.")]


def _switch_off(context: Context, asked: bool) -> None:
    if asked:
        context.with_resource(fast_paths(False))


NoFastPaths = Annotated[
    bool,
    Option(
        "--no-fast-paths", callback=_switch_off, help="Run each model as transformers would. It is slower."
    ),
]


def given(**settings: Any) -> dict[str, Any]:
    return {
        name: str(value) if isinstance(value, Path) else value
        for name, value in settings.items()
        if value is not None
    }
