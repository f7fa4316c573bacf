"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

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
        help="core (the default), never-cycled, extension, period, shuffled or punctuation. Repeat for more.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print every result as JSON.")]
TablesOut = Annotated[Path | None, Option(help="Also write each table as CSV into this new or empty folder.")]
