"""Training batches. Batch n depends on the seed and n alone, so any process can resume anywhere."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from mechinterp.errors import UserError
from mechinterp.flow.features import Features
from mechinterp.flow.settings import Training
from mechinterp.flow.symbols import Symbols
from mechinterp.flow.training.corpus import Recording
from mechinterp.flow.training.objective import Batch
from mechinterp.store.audio import read_clip_at

_KEPT_IN_MEMORY = 1 << 26  # feature values


class Batches(Dataset):
    def __init__(
        self,
        recordings: Sequence[Recording],
        frames: Sequence[int],
        symbols: Symbols,
        features: Features,
        training: Training,
    ) -> None:
        self._recordings, self._symbols, self._features, self._training = (
            recordings,
            symbols,
            features,
            training,
        )
        self._mean_frames = sum(frames) / len(frames)
        self.in_memory = sum(frames) * features.size <= _KEPT_IN_MEMORY
        self._kept: dict[int, Tensor] = {}
        self._groups: list[list[int]] = [[]]
        for clip in np.argsort(frames, kind="stable").tolist():
            size = len(self._groups[-1])
            if size and (size == training.batch_clips or (size + 1) * frames[clip] > training.batch_frames):
                self._groups.append([])
            self._groups[-1].append(clip)

    def _encoded(self, clip: int) -> Float[Tensor, "frame feature"]:
        if (encoded := self._kept.get(clip)) is None:
            audio = read_clip_at(self._recordings[clip].audio, self._features.sample_rate)
            encoded = self._features.encode(torch.from_numpy(audio))
            if self.in_memory:
                self._kept[clip] = encoded
        return encoded

    def utterances(self, number: int) -> list[list[int]]:
        """The clips that make up each row of a batch."""
        training = self._training
        fewest, most = training.join
        if most == 1:
            epoch, place = divmod(number, len(self._groups))
            return [
                [clip] for clip in self._groups[_shuffled(training.seed, epoch, len(self._groups))[place]]
            ]
        rng = np.random.default_rng([training.seed, number])
        ramp = min(1, number // training.batches_per_update / (training.join_ramp * training.updates))
        count = rng.integers(fewest, fewest + np.ceil((most - fewest) * ramp), endpoint=True)
        rows = np.clip(round(training.batch_frames / (count * self._mean_frames)), 1, training.batch_clips)
        return rng.integers(len(self._recordings), size=(rows, count)).tolist()

    def __getitem__(self, number: int) -> Batch | UserError:
        """An error is returned, since a loader's worker would wrap a raised one in a traceback."""
        rows = self.utterances(number)
        try:
            features = [torch.cat([self._encoded(clip) for clip in row]) for row in rows]
        except UserError as error:
            return error
        texts = [self._symbols.encode(" ".join(self._recordings[clip].text for clip in row)) for row in rows]
        frames = torch.tensor([len(row) for row in features])
        return Batch(pad_sequence(features, batch_first=True), frames, pad_sequence(texts, batch_first=True))


@lru_cache(2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
