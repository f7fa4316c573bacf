"""Drawing tokens by the Gumbel-max rule, without ever sorting the vocabulary."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechinterp.engine.noise import gumbel
from mechinterp.errors import UserError
from mechinterp.sampling import Sampling

_RECENT = 10  # tokens that repetition-aware sampling looks back over
_BLOCK = 256
_REDRAW_STREAM = 127  # past any codebook


def candidates(
    logits: Float[Tensor, "item token"], sampling: Sampling
) -> tuple[Float[Tensor, "item kept"], Int[Tensor, "item kept"]]:
    """The tempered logits and ids of the top tokens, with -inf for those truncated away."""
    vocabulary, temperature = logits.shape[1], sampling.temperature
    top_k = min(sampling.top_k, vocabulary)
    size = top_k + 8 if top_k else 64
    while True:
        values, ids = logits.topk(min(size, vocabulary))
        values = values / temperature
        if top_k:  # ties with the k-th token stay, as in transformers
            values = values.masked_fill(values < values[:, top_k - 1, None], -torch.inf)
        dropped = values.isinf()
        # With top-k, the nucleus is a share of what top-k left, so all of that must be in view.
        whole = dropped[:, -1] if top_k else None
        if sampling.top_p < 1:
            total = (values if top_k else logits / temperature).logsumexp(1, keepdim=True)
            shares = (values - total).exp()
            dropped = dropped | (shares.cumsum(1) - shares >= sampling.top_p)
        if sampling.min_p:
            dropped = dropped | ((values - values[:, :1]).exp() < sampling.min_p)
        if size >= vocabulary or (dropped[:, -1] if whole is None else whole).all():
            return values.masked_fill(dropped, -torch.inf), ids
        size *= 8


class Sampler:
    """The sampling state of a batch: each row's noise key, and the tokens that it has used."""

    def __init__(
        self,
        sampling: Sampling,
        keys: Sequence[int],
        penalised: Sequence[Sequence[int]],
        device: torch.device,
    ) -> None:
        self.sampling = sampling
        self.step = 0
        self.redraws = torch.zeros(len(keys), dtype=torch.long, device=device)
        self._keys = torch.tensor(keys, device=device)
        self._penalised = penalised
        self._seen: Tensor | None = None
        self._recent = torch.full((len(keys), _RECENT), -1, device=device)

    def keep(self, rows: Int[Tensor, " item"]) -> None:
        self._keys, self._recent = self._keys[rows], self._recent[rows]
        self.redraws = self.redraws[rows]
        if self._seen is not None:
            self._seen = self._seen[rows]

    def first(self, logits: Float[Tensor, "item token"]) -> Int[Tensor, " item"]:
        logits = self.penalise(logits.float())
        token = self.further(logits, 0, self.sampling)
        if (threshold := self.sampling.repetition_aware) is not None:
            again = (1 + (self._recent == token[:, None]).sum(1)).double() / _RECENT > threshold
            token = torch.where(again, self._from_all(logits, _REDRAW_STREAM), token)
            self.redraws += again
        return token

    def remember(self, token: Int[Tensor, " item"]) -> None:
        """Note the token that each row really used, which may have been forced on it."""
        self._recent[:, self.step % _RECENT] = token
        if self._seen is not None:
            self._seen.scatter_(1, token[:, None], True)

    def further(
        self, logits: Float[Tensor, "item token"], codebook: int, sampling: Sampling
    ) -> Int[Tensor, " item"]:
        logits = logits.float()
        best = logits.amax(1)
        if not best.isfinite().all():
            raise UserError(
                f"The model's logits are NaN or infinite at frame {self.step}. "
                "Check its weights and any edit, or try float32."
            )
        if sampling.temperature == 0:
            return logits.argmax(1)
        if sampling.top_k or sampling.top_p < 1 or sampling.min_p:
            return self._pick(*candidates(logits, sampling), stream=2 * codebook)
        return self._from_all(logits / sampling.temperature, codebook)

    def penalise(self, logits: Float[Tensor, "item token"]) -> Float[Tensor, "item token"]:
        penalty = self.sampling.repetition_penalty
        if penalty == 1:
            return logits
        if self._seen is None:
            self._seen = torch.zeros_like(logits, dtype=torch.bool)
            for row, ids in enumerate(self._penalised):
                self._seen[row, list(ids)] = True
        used = logits[self._seen]
        return logits.masked_scatter(self._seen, torch.where(used < 0, used * penalty, used / penalty))

    def _pick(
        self, values: Float[Tensor, "item kept"], ids: Int[Tensor, "item kept"], stream: int
    ) -> Int[Tensor, " item"]:
        winner = (values + gumbel(self._keys, self.step, stream, ids)).argmax(1, keepdim=True)
        return ids.gather(1, winner)[:, 0]

    def _from_all(self, logits: Float[Tensor, "item token"], codebook: int) -> Int[Tensor, " item"]:
        """Draw a block of the vocabulary, then a token in it: exact, with far less noise to make."""
        padded = torch.nn.functional.pad(logits, (0, -logits.shape[1] % _BLOCK), value=-torch.inf)
        blocks = padded.unflatten(1, (-1, _BLOCK))
        rows, block_ids, within = (torch.arange(n, device=logits.device) for n in blocks.shape)
        block = self._pick(blocks.logsumexp(2), block_ids.expand(len(rows), -1), 2 * codebook + 1)
        return self._pick(blocks[rows, block], block[:, None] * _BLOCK + within, 2 * codebook)
