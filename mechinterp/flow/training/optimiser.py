"""One training update: the optimisers, their schedule, and the moving average of the weights."""

from typing import Any

import torch

from mechinterp.flow.dit import DiT
from mechinterp.flow.settings import Training


def rate_share(training: Training, update: int) -> float:
    """Up in a line over the warm-up, level, then down in a line to zero."""
    decay = training.decay_share * max(training.updates - training.warmup, 1)
    return min((update + 1) / max(training.warmup, 1), 1.0, (training.updates - update) / decay)


class Optimiser:
    def __init__(self, network: DiT, training: Training) -> None:
        self._training, self._network = training, network
        self._weights: dict[str, torch.Tensor] = dict(network.named_parameters())
        self.average = {name: weight.detach().clone() for name, weight in self._weights.items()}
        hidden = {
            name: weight
            for name, weight in self._weights.items()
            if training.muon_rate and "blocks." in name and "modulation" not in name and weight.ndim == 2
        }
        rest = [weight for name, weight in self._weights.items() if name not in hidden]
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(rest, training.learning_rate, fused=True)
        ]
        if training.muon_rate:
            self._parts.append(torch.optim.Muon(list(hidden.values()), training.muon_rate, weight_decay=0.01))

    def step(self, update: int) -> bool:
        """Apply the gradients and clear them. If any is not finite, leave the weights and return False."""
        training, weights = self._training, list(self._weights.values())
        if not torch.nn.utils.clip_grad_norm_(weights, training.max_grad_norm, foreach=True).isfinite():
            self._network.zero_grad()
            return False
        for part, peak in zip(self._parts, (training.learning_rate, training.muon_rate or 0), strict=False):
            part.param_groups[0]["lr"] = peak * rate_share(training, update)
            part.step()
            part.zero_grad()
        if (update + 1) % training.ema_every and update + 1 < training.updates:
            return True
        # The average forgets quickly at first, so that the random start leaves it.
        decay = min(training.ema, 1 - (1 + update) ** (-2 / 3))
        with torch.no_grad():
            torch._foreach_lerp_(list(self.average.values()), weights, 1 - decay)
        return True

    def state(self) -> dict[str, Any]:
        parts = [part.state_dict() for part in self._parts]
        return {"weights": self._network.state_dict(), "average": self.average, "optimisers": parts}

    def restore(self, state: dict[str, Any]) -> None:
        self._network.load_state_dict(state["weights"])
        for name, average in self.average.items():
            average.copy_(state["average"][name])
        for part, saved in zip(self._parts, state["optimisers"], strict=True):
            part.load_state_dict(saved)
