"""Cluster the recorded frames into codes, and train the decoder that voices them."""

import numpy as np
import torch
from jaxtyping import Float
from rich.progress import track
from sklearn.cluster import KMeans
from torch import Tensor

from mechinterp.backbones.demo import codec
from mechinterp.backbones.demo.design import Design
from mechinterp.backbones.demo.lexicon import Lexicon
from mechinterp.demo_build.recordings import Recordings

_ROWS, _FRAMES = 8, 96
_PAUSE_S = 0.16


def cluster(recordings: Recordings, design: Design) -> tuple[Float[Tensor, "code feature"], Lexicon]:
    """The centroids of codes 1 and up, and each rendition's codes. Code 0 is kept for pauses."""
    clips = [clip for renditions in recordings.values() for clip in renditions]
    kmeans = KMeans(codec.CODES - 1, n_init=1, random_state=0).fit(torch.cat(clips).numpy())
    codes = iter(np.split(kmeans.labels_ + 1, np.cumsum([len(clip) for clip in clips])))
    renditions = {word: [next(codes).tolist() for _ in each] for word, each in recordings.items()}
    return torch.from_numpy(kmeans.cluster_centers_), Lexicon(renditions, design.letters_per_token)


def train_decoder(
    centroids: Float[Tensor, "code feature"],
    lexicon: Lexicon,
    recordings: Recordings,
    design: Design,
    steps: int,
    bfloat16: bool,
) -> codec.Decoder:
    torch.manual_seed(0)
    clips = [clip for renditions in recordings.values() for clip in renditions]
    codes = [torch.tensor(each) for renditions in lexicon.renditions.values() for each in renditions]
    decoder = codec.Decoder(design)
    decoder.centroids.requires_grad_(False)
    decoder.centroids.weight[codec.SILENCE] = 0
    decoder.centroids.weight[1:] = centroids
    torch.nn.init.zeros_(decoder.correction.weight)
    torch.nn.init.normal_(decoder.embedding.weight, std=0.3)

    pauses, frames = len(clips) // 20, round(_PAUSE_S * design.frame_rate)
    clips += [torch.zeros(frames, centroids.shape[1])] * pauses
    codes += [torch.full((frames,), codec.SILENCE)] * pauses
    optimiser = torch.optim.AdamW(decoder.parameters(), weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, steps, pct_start=0.05)
    rng = np.random.default_rng(0)
    for _ in track(range(steps), "Training the codec"):
        picks = rng.integers(len(clips), size=_ROWS * _FRAMES // 3)
        inputs, targets = (
            torch.cat([source[i] for i in picks])[: _ROWS * _FRAMES].unflatten(0, (_ROWS, -1))
            for source in (codes, clips)
        )
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = torch.nn.functional.smooth_l1_loss(decoder(inputs), targets, beta=0.05)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return decoder.eval()
