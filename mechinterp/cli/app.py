"""The `mechinterp` command."""

import sys

import typer

from mechinterp.cli import flow, models, speak, stages, tables
from mechinterp.errors import UserError
from mechinterp.process import collect_garbage_less, keep_interrupts

app = typer.Typer(
    help="Does a text-to-speech model lose count on repeated text, and what happens inside it?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    stages.run,
    stages.synthesize,
    stages.judge,
    stages.capture,
    stages.analyze,
    stages.explain,
    stages.patch,
    stages.report,
    stages.figures,
):
    app.command(rich_help_panel="Study a model")(command)
for command in (tables.stimuli, tables.score, tables.gate, tables.panel, tables.audit):  # type: ignore[assignment]
    app.command(rich_help_panel="Score and compare any system")(command)
for command in (speak.speak, speak.split):  # type: ignore[assignment]
    app.command(rich_help_panel="Repair")(command)
for command in (models.models, models.doctor):  # type: ignore[assignment]
    app.command(rich_help_panel="Models")(command)
app.add_typer(flow.app, name="flow", rich_help_panel="Models")


def main() -> None:
    collect_garbage_less()
    keep_interrupts()
    # Tables are UTF-8 wherever they are piped, whatever the locale.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app()
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
