"""The words of `demo` at five paces, cut into frames of half the length."""

import torch

from mechinterp.backbones.demo.adapter import DemoBackbone
from mechinterp.backbones.demo.codec import SILENCE
from mechinterp.backbones.demo.design import Design
from mechinterp.demo_build.recordings import Recordings, stretched

DESIGN = Design(
    mels_per_frame=4,
    decoder_width=192,
    decoder_depth=4,
    letters_per_token=3,
    sampling={"min_p": 0.1},  # a lower temperature would also make pauses rarer
)
PACES = (0.7, 0.8, 0.9, 1.0, 1.15)  # a word's length, as a multiple of its length in `demo`


def paced_words(demo: DemoBackbone) -> Recordings:
    """Each word's clearest rendition, as the codec of `demo` voices it, at each pace in order."""
    recordings = {}
    for word, (codes, *_) in demo.lexicon.renditions.items():
        mels = demo.decoder(torch.tensor([[SILENCE, *codes, SILENCE]]))[0, 1:-1]
        frames = len(codes) * Design().mels_per_frame / DESIGN.mels_per_frame
        recordings[word] = [stretched(mels, round(frames * pace), DESIGN.mels_per_frame) for pace in PACES]
    return recordings
