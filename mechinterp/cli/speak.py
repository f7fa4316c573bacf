"""Commands that have one text said rightly."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mechinterp as mi
from mechinterp.cli.options import MODEL_HELP, Device, NoFastPaths, Voice, VoiceText, given

Text = Annotated[str, Argument(help="What to say. If it starts with a dash, put -- before it.")]


def speak(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    text: Text,
    out: Annotated[Path, Option(help="The clip to write: .wav or .flac.")],
    repair: Annotated[
        str | None, Option(help="split or treadmill, so that repeated words are said as often as written.")
    ] = None,
    seed: Annotated[int, Option(help="Another seed gives another take.")] = 0,
    max_seconds: Annotated[
        float | None, Option(help="Give up after this much audio. By default, 10 s and 1.5 s a word.")
    ] = None,
    voice: Voice = None,
    voice_text: VoiceText = None,
    device: Device = None,
    no_fast_paths: NoFastPaths = False,
) -> None:
    """Say one text, and write the clip."""
    from mechinterp.tools.speak import speak_to_file

    loading = given(voice=voice, voice_text=voice_text, device=device)
    speak_to_file(model, text, out, repair, seed, max_seconds, **loading)
    print(out)


def split(text: Text) -> None:
    """Print a text in pieces that any speech system can count, one a line."""
    for piece in mi.split(text):
        print(" ".join(piece.splitlines()))
