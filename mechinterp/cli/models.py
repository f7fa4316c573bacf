"""Commands about models themselves."""

from typing import Annotated

import typer
from typer import Argument, Option

import mechinterp as mi
from mechinterp.backbones.registry import catalogue
from mechinterp.cli.options import MODEL_HELP, Device, Judge, NoFastPaths, Voice, VoiceText, given


def models() -> None:
    """Each preset, its licence, what it supports, and the command that installs what is missing."""
    rows = catalogue()
    widths = [max(len(row[column]) for row in rows) + 2 for column in ("model", "licence")]
    print(f"{'Model':{widths[0]}}{'Licence':{widths[1]}}Supports")
    for row in rows:
        print(f"{row['model']:{widths[0]}}{row['licence']:{widths[1]}}{row['supports']}")
        if row["install"]:
            print(f"{'':{widths[0]}}first run: {row['install']}")
    print("\nYour own checkpoint is family:hub-id-or-folder. Confirm each licence on the model's card.")


def doctor(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    judge: Judge = None,
    sentence: Annotated[str | None, Option(help="A plain sentence in the model's language.")] = None,
    voice: Voice = None,
    voice_text: VoiceText = None,
    device: Device = None,
    dtype: Annotated[str | None, Option(help="float32 or bfloat16.")] = None,
    no_fast_paths: NoFastPaths = False,
) -> None:
    """Check that a checkpoint works as the engine assumes. Exits with status 1 if it does not."""
    from mechinterp.report.terminal import doctor_text

    checks = mi.doctor(
        model,
        judge,
        **given(sentence=sentence, voice=voice, voice_text=voice_text, device=device, dtype=dtype),
    )
    print(doctor_text(checks))
    raise typer.Exit(int(not checks.passed.all()))
