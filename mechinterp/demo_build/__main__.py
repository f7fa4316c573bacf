"""Record the words, train the codec, train the models, and save them."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from safetensors.torch import save_file
from transformers import LlamaForCausalLM

from mechinterp.backbones.demo.adapter import DemoBackbone
from mechinterp.backbones.demo.codec import Decoder
from mechinterp.backbones.demo.design import Design
from mechinterp.backbones.demo.lexicon import Lexicon
from mechinterp.demo_build.codec_training import cluster, train_decoder
from mechinterp.demo_build.letters.training import train_model
from mechinterp.demo_build.letters.voice import DESIGN, paced_words
from mechinterp.demo_build.model_training import train_models
from mechinterp.demo_build.recordings import record_words
from mechinterp.demo_build.retakes import with_retakes
from mechinterp.judge import SMALL_JUDGE
from mechinterp.judge.ctc import CtcRecogniser


def _save(
    out: Path, design: Design, lexicon: Lexicon, decoder: Decoder, models: dict[str, LlamaForCausalLM]
) -> None:
    """All together at the end, so that an interrupted build leaves no codec beside other models."""
    design.write(out)
    lexicon.write(out)
    save_file({k: v.to(torch.float16) for k, v in decoder.state_dict().items()}, out / "codec.safetensors")
    for name, model in models.items():
        model.save_pretrained(out / name)


def _build_demo(out: Path) -> None:
    judge, design = CtcRecogniser(SMALL_JUDGE, "cpu"), Design()
    recordings = record_words(judge)
    centroids, lexicon = cluster(recordings, design)
    retaken = with_retakes(judge, recordings)
    decoder = train_decoder(centroids, lexicon, retaken, design, steps=8000, bfloat16=True)
    _save(out, design, lexicon, decoder, dict(train_models(lexicon)))


def _build_letters(out: Path) -> None:
    recordings = paced_words(DemoBackbone("demo", torch.device("cpu"), torch.float32))
    centroids, lexicon = cluster(recordings, DESIGN)
    decoder = train_decoder(centroids, lexicon, recordings, DESIGN, steps=3000, bfloat16=False)
    checkpoint = out / "checkpoint.pt"
    _save(out, DESIGN, lexicon, decoder, {"demo-letters": train_model(lexicon, checkpoint).half()})
    checkpoint.unlink()


def build(
    out: Annotated[Path, typer.Argument(help="The folder for the codec and its models.")],
    letters: Annotated[
        bool, typer.Option("--letters", help="Build demo-letters instead, from the bundled demo's voice.")
    ] = False,
) -> None:
    """Rebuild demo and demo-twin, or demo-letters. Load a result as demo:OUT/NAME."""
    out.mkdir(parents=True, exist_ok=True)
    (_build_letters if letters else _build_demo)(out)


typer.run(build)
