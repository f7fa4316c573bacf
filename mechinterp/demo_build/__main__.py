"""Record the words, train the codec, train both models, and save them."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from safetensors.torch import save_file

from mechinterp.demo_build.codec_training import cluster, train_decoder
from mechinterp.demo_build.model_training import train_models
from mechinterp.demo_build.recordings import record_words
from mechinterp.demo_build.retakes import with_retakes
from mechinterp.judge import SMALL_JUDGE
from mechinterp.judge.ctc import CtcRecogniser


def build(out: Annotated[Path, typer.Argument(help="The folder for the codec and both models.")]) -> None:
    """Rebuild demo and demo-twin. Load the results as demo:OUT/demo and demo:OUT/demo-twin."""
    out.mkdir(parents=True, exist_ok=True)
    judge = CtcRecogniser(SMALL_JUDGE, "cpu")
    recordings = record_words(judge)
    centroids, lexicon = cluster(recordings)
    decoder = train_decoder(centroids, lexicon, with_retakes(judge, recordings))
    models = dict(train_models(lexicon))
    # Saved together at the end, so that an interrupted build leaves no codec beside other models.
    lexicon.write(out)
    save_file({k: v.to(torch.float16) for k, v in decoder.state_dict().items()}, out / "codec.safetensors")
    for name, model in models.items():
        model.save_pretrained(out / name)


typer.run(build)
