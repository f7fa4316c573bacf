"""Muon in float32. PyTorch's own works in bfloat16, which takes 0.6 s a step on a processor without it."""

from collections import defaultdict
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

_MOMENTUM = 0.95
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


def _orthogonalised(x: Float[Tensor, "matrix outputs inputs"]) -> Float[Tensor, "matrix outputs inputs"]:
    if x.shape[1] > x.shape[2]:
        return _orthogonalised(x.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        groups = [{"params": each} for each in by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices, rate = group["params"], group["lr"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            momentum = self.state[matrices[0]].setdefault("momentum", torch.zeros_like(gradients))
            momentum.lerp_(gradients, 1 - _MOMENTUM)
            updates = _orthogonalised(gradients.lerp(momentum, _MOMENTUM))
            tallness = max(1, updates.shape[1] / updates.shape[2])
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.mul_(1 - rate * group["weight_decay"]).sub_(update, alpha=rate * tallness**0.5)
