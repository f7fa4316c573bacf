"""`mechinterp flow`: looped flow-matching models."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import mechinterp as mi
from mechinterp.cli.options import Device, Judge, NoFastPaths, given

app = Typer(help="Train, evaluate and diagnose looped flow-matching models.", no_args_is_help=True)

Recipe = Annotated[str, Argument(help="small, paper, or a recipe file.")]
Models = Annotated[list[str], Argument(metavar="MODEL...", help="A folder that flow train wrote, or f5-tts.")]
Sentences = Annotated[
    Path | None,
    Option(
        "--list",
        help="A Seed-TTS or LibriSpeech-PC list, or a CSV. By default, the small recipe's own sentences.",
    ),
]
AudioRoot = Annotated[
    Path | None, Option(help="Where the list's paths start; for LibriSpeech-PC, test-clean.")
]
Limit = Annotated[int | None, Option(help="Use only this many sentences.")]
Out = Annotated[Path, Option(help="The folder for clips, tables and the report. Run again to resume.")]
TrueDuration = Annotated[
    bool, Option("--true-duration", help="Take each duration from the recording, not the prompt.")
]
Dtype = Annotated[str, Option(help="float32, as in the paper, or bfloat16.")]


@app.command()
def layouts(recipe: Recipe = "paper") -> None:
    """The seven published layouts: parameters in millions, and block calls."""
    print(mi.flow_layouts(recipe).to_string(index=False, float_format="{:.1f}".format))


@app.command()
def train(
    recipe: Recipe = "small",
    layout: Annotated[str | None, Option(help="One of flow layouts, or block numbers like 0,1,1,2.")] = None,
    data: Annotated[Path | None, Option(help="A LibriTTS folder, or a CSV of audio and text.")] = None,
    out: Annotated[Path | None, Option(help="The model's folder. By default, one under artifacts/.")] = None,
    updates: Annotated[int | None, Option(help="In place of the recipe's number.")] = None,
    device: Device = None,
    no_fast_paths: NoFastPaths = False,
) -> None:
    """Train a model. Run it again to resume. For several GPUs: accelerate launch -m mechinterp flow train."""
    print(mi.train_flow(recipe, out, device, **given(layout=layout, data=data, updates=updates)))


@app.command()
def evaluate(
    models: Models,
    sentences: Sentences = None,
    out: Out = Path("artifacts/flow-evaluation"),
    steps: Annotated[
        list[int] | None, Option(help="Euler steps (4 and 32 by default). Repeat for more.")
    ] = None,
    seed: Annotated[list[int] | None, Option(help="0, 1 and 2 by default. Repeat for more.")] = None,
    limit: Limit = None,
    audio_root: AudioRoot = None,
    true_duration: TrueDuration = False,
    guidance: Annotated[float | None, Option(help="2 by default.")] = None,
    sway: Annotated[float | None, Option(help="-1 by default.")] = None,
    judge: Judge = None,
    speaker_model: Annotated[
        str | None, Option(help="For SIM-o: wavlm_large_finetune.pth, or a transformers x-vector model.")
    ] = None,
    utmos: Annotated[Path | None, Option(help="For UTMOS: utmos22_strong_step7459_v1.pt.")] = None,
    device: Device = None,
    dtype: Dtype = "float32",
    no_fast_paths: NoFastPaths = False,
) -> None:
    """WER, SIM-o, UTMOS, real-time factor and peak memory, with paired intervals between models."""
    from mechinterp.flow.report import flow_text

    options = given(
        steps=steps or None,
        seeds=seed or None,
        guidance=guidance,
        sway=sway,
        judge=judge,
        speaker_model=speaker_model,
        utmos=utmos,
    )
    result = mi.evaluate_flow(
        models,
        sentences,
        out,
        limit=limit,
        audio_root=audio_root,
        true_duration=true_duration,
        device=device,
        dtype=dtype,
        **options,
    )
    print(f"{flow_text(result)}\n\nReport: {out / 'report.html'}")


@app.command()
def diagnose(
    models: Models,
    sentences: Sentences = None,
    out: Out = Path("artifacts/flow-diagnosis"),
    limit: Limit = 128,
    removal: Annotated[
        bool, Option(help="Measure WER without each call in turn. This is the slow part.")
    ] = True,
    keep: Annotated[int, Option(help="Store the states of this many sentences.")] = 1,
    audio_root: AudioRoot = None,
    true_duration: TrueDuration = False,
    judge: Judge = None,
    device: Device = None,
    dtype: Dtype = "float32",
    no_fast_paths: NoFastPaths = False,
) -> None:
    """Each call's relative update, the cosine between visits, and call removal."""
    from mechinterp.flow.report import flow_text

    result = mi.diagnose_flow(
        models, sentences, out, limit, removal, keep, audio_root, true_duration, judge, device, dtype
    )
    print(f"{flow_text(result)}\n\nReport: {out / 'report.html'}")
