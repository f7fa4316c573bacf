"""Speech for the small recipe: the demo model's words, one clip each, and test sentences made of them."""

from pathlib import Path

import numpy as np
import torch

from mechinterp.backbones.demo.adapter import DemoBackbone
from mechinterp.backbones.stacked_mels import SAMPLE_RATE
from mechinterp.store.atomic import write_text
from mechinterp.store.audio import write_clip
from mechinterp.store.tables import rows_as_csv

TEST_SENTENCES, _TEST_WORDS = 200, (4, 10)
_TEST_SEED = 2027


def write_generated(folder: Path) -> Path:
    """Write train.csv, test.csv and their clips, and return the first.

    Training joins the words at random, so a given sentence of four or more is all but sure to be unseen.
    """
    if (manifest := folder / "train.csv").exists():
        return manifest
    folder.mkdir(parents=True, exist_ok=True)
    demo = DemoBackbone("demo", torch.device("cpu"), torch.float32)
    clips = {word: demo.voiced(torch.tensor(codes[0])) for word, codes in demo.lexicon.renditions.items()}
    rng = np.random.default_rng(_TEST_SEED)
    lengths = rng.integers(*_TEST_WORDS, TEST_SENTENCES, endpoint=True)
    sentences = [" ".join(rng.choice(list(clips), length)) for length in lengths]
    for name, texts in ("test", sentences), ("train", list(clips)):
        rows = [(f"{name}-{number:03}.flac", text) for number, text in enumerate(texts)]
        for file, text in rows:
            write_clip(folder / file, np.concatenate([clips[word] for word in text.split()]), SAMPLE_RATE)
        write_text(folder / f"{name}.csv", rows_as_csv(["audio", "text"], rows))
    return manifest
