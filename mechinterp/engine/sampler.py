"""Drawing tokens by the Gumbel-max rule, without ever sorting the vocabulary."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechinterp.accel.graphs import RowGraphs
from mechinterp.backbones.protocol import Prompt
from mechinterp.engine.noise import gumbel
from mechinterp.sampling import Sampling

_RECENT = 10  # tokens that repetition-aware sampling looks back over
_BLOCK = 256
_REDRAW_STREAM = 127  # past any codebook


def candidates(
    logits: Float[Tensor, "item token"], sampling: Sampling, at_once: bool = False
) -> tuple[Float[Tensor, "item kept"], Int[Tensor, "item kept"]]:
    """The tempered logits and ids of the top tokens, with -inf for those truncated away.

    It looks at a few tokens, then at more if it must. A graph cannot decide that, so it takes all `at_once`.
    """
    vocabulary, temperature = logits.shape[1], sampling.temperature
    top_k = min(sampling.top_k, vocabulary)
    size = vocabulary if at_once else top_k + 8 if top_k else 64
    while True:
        values, ids = logits.topk(min(size, vocabulary))
        values = values / temperature
        if top_k:  # ties with the k-th token stay, as in transformers
            values = values.masked_fill(values < values[:, top_k - 1, None], -torch.inf)
        dropped = values.isinf()
        # With top-k, the nucleus is a share of what top-k left, so all of that must be in view.
        whole = dropped[:, -1] if top_k else None
        if sampling.top_p < 1:
            total = (values if top_k and not sampling.top_p_of_all else logits / temperature).logsumexp(
                1, keepdim=True
            )
            shares = (values - total).exp()
            dropped = dropped | (shares.cumsum(1) - shares >= sampling.top_p)
        if sampling.min_p:
            dropped = dropped | ((values - values[:, :1]).exp() < sampling.min_p)
        if size >= vocabulary or (dropped[:, -1] if whole is None else whole).all():
            return values.masked_fill(dropped, -torch.inf), ids
        size *= 8


class Past(NamedTuple):
    """A row's, after a rewind."""

    prompt: Prompt
    made: int  # frames in all. Noise follows these, so that no stretch is drawn twice alike
    tokens: list[int]  # those that the model remembers, which are all that the repetition rules see
    redraws: int


class Sampler:
    """The sampling state of a batch: each row's noise key, its frame, and the tokens that it has used."""

    def __init__(
        self,
        sampling: Sampling,
        device: torch.device,
        early_stop_ids: Int[Tensor, " token"] | None = None,
        graphs: RowGraphs | None = None,
        plain: bool = False,
    ) -> None:
        self.sampling, self._early_stop_ids, self._graphs = sampling, early_stop_ids, graphs
        self.plain, self._in_graph, self._replayed = plain, False, 0
        self._state = torch.zeros(0, 5 + _RECENT, dtype=torch.long, device=device)
        self.adjust: Callable[[Tensor], Tensor] | None = None  # the first codebook's logits, before all else
        self._seen: Tensor | None = None
        self._unseen: list[Sequence[int]] = []  # the penalised ids of rows that `_seen` lacks so far

    def _set_state(self, state: Int[Tensor, "item field"]) -> None:
        self._state = state
        self._keys, self._steps, self._min_frames, self.redraws, self.broken = state[:, :5].T
        self._recent = state[:, 5:]

    def add(self, keys: Sequence[int], prompts: Sequence[Prompt]) -> None:
        rows = [
            [key, 0, prompt.min_frames, 0, 0] + [-1] * _RECENT
            for key, prompt in zip(keys, prompts, strict=True)
        ]
        self._set_state(torch.cat([self._state, self._state.new_tensor(rows)]))
        if self.sampling.repetition_penalty != 1:
            self._unseen += [prompt.penalised for prompt in prompts]

    def keep(self, rows: Int[Tensor, " item"]) -> None:
        self._set_state(self._state[rows])
        if self._seen is not None:
            self._seen = self._seen[rows]

    def resume(self, pasts: dict[int, Past]) -> None:
        """Set these rows right, since the steps in which they read frames again made none."""
        fields = []
        for row, (prompt, made, tokens, redraws) in pasts.items():
            recent, turn = ([-1] * _RECENT + tokens)[-_RECENT:], -made % _RECENT
            min_frames = prompt.min_frames + made - len(tokens)
            fields.append([made, min_frames, redraws, 0, *recent[turn:], *recent[:turn]])
            if self._seen is not None:
                self._seen[row] = False
                self._seen[row, [*prompt.penalised, *tokens]] = True
        self._state[list(pasts), 1:] = self._state.new_tensor(fields)

    @property
    def step(self) -> int:
        return int(self._steps[0])

    def first(self, logits: Float[Tensor, "item token"]) -> Int[Tensor, " item"]:
        logits = self.penalise(self.adjust(logits.float()) if self.adjust else logits.float())
        if (ids := self._early_stop_ids) is not None:
            early = (self._steps < self._min_frames)[:, None]
            logits = logits.index_copy(1, ids, logits[:, ids].masked_fill(early, -torch.inf))
        token = self.further(logits, 0, self.sampling)
        if (threshold := self.sampling.repetition_aware) is not None:
            again = (1 + (self._recent == token[:, None]).sum(1)).double() / _RECENT > threshold
            if self.sampling.redraw_differs:
                logits = logits.scatter(1, token[:, None], -torch.inf)
            token = torch.where(again, self._from_all(logits, _REDRAW_STREAM), token)
            self.redraws += again
        return token

    def remember(self, token: Int[Tensor, " item"]) -> None:
        """End the step with the token that each row really used, which may have been forced on it."""
        self._recent.scatter_(1, self._steps[:, None] % _RECENT, token[:, None])
        if self._seen is not None:
            self._seen.scatter_(1, token[:, None], True)
        self._steps += 1
        self._replayed = 0

    def further(
        self, logits: Float[Tensor, "item token"], codebook: int, sampling: Sampling
    ) -> Int[Tensor, " item"]:
        logits = logits.float()
        broken = ~logits.amax(1).isfinite()
        self.broken |= broken
        if self._in_graph or broken.any():  # such a row ends here, but the others must still draw
            logits = torch.where(
                broken[:, None], -torch.arange(logits.shape[1], device=logits.device), logits
            )
        if sampling.temperature == 0 or self.sampling.temperature == 0:
            return logits.argmax(1)
        if sampling.top_k or sampling.top_p < 1 or sampling.min_p:
            return self._pick(*candidates(logits, sampling, self._in_graph), stream=2 * codebook)
        return self._from_all(logits / sampling.temperature, codebook)

    def replayed(self, work: Callable[..., Tensor], *tensors: Tensor) -> Int[Tensor, "item codebook"]:
        if self._graphs is None:
            return work(self, *tensors)

        def with_own_state(state: Int[Tensor, "item field"], *tensors: Tensor) -> Tensor:
            twin = Sampler(self.sampling, state.device)
            twin._set_state(state.clone())
            twin._in_graph = True
            return torch.cat([work(twin, *tensors), twin.broken[:, None]], 1)

        self._replayed += 1  # a step may replay several things, always in the same order
        output = self._graphs.run(self._replayed, with_own_state, self._state, *tensors)
        self.broken |= output[:, -1]
        return output[:, :-1].clone()

    def penalise(self, logits: Float[Tensor, "item token"]) -> Float[Tensor, "item token"]:
        penalty = self.sampling.repetition_penalty
        if penalty == 1:
            return logits
        if self._unseen:
            new = torch.zeros_like(logits[: len(self._unseen)], dtype=torch.bool)
            for row, ids in enumerate(self._unseen):
                new[row, list(ids)] = True
            self._seen, self._unseen = new if self._seen is None else torch.cat([self._seen, new]), []
        assert self._seen is not None
        used = logits[self._seen]
        return logits.masked_scatter(self._seen, torch.where(used < 0, used * penalty, used / penalty))

    def _pick(
        self, values: Float[Tensor, "item kept"], ids: Int[Tensor, "item kept"], stream: int
    ) -> Int[Tensor, " item"]:
        winner = (values + gumbel(self._keys, self._steps[:, None], stream, ids)).argmax(1, keepdim=True)
        return ids.gather(1, winner)[:, 0]

    def _from_all(self, logits: Float[Tensor, "item token"], codebook: int) -> Int[Tensor, " item"]:
        """Draw a block of the vocabulary, then a token in it: exact, with far less noise to make."""
        padded = torch.nn.functional.pad(logits, (0, -logits.shape[1] % _BLOCK), value=-torch.inf)
        blocks = padded.unflatten(1, (-1, _BLOCK))
        rows, block_ids, within = (torch.arange(n, device=logits.device) for n in blocks.shape)
        block = self._pick(blocks.logsumexp(2), block_ids.expand(len(rows), -1), 2 * codebook + 1)
        return self._pick(blocks[rows, block], block[:, None] * _BLOCK + within, 2 * codebook)
