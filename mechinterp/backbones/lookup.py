"""Embedding a text's tokens, which a tokenizer that is not the model's own may put outside the table."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechinterp.errors import UserError


def looked_up(table: nn.Module, ids: Sequence[int]) -> Float[Tensor, "position width"]:
    """`table` is an embedding, or a module that starts with one. It is called on a batch of one."""
    weight = next(table.parameters())
    if (largest := max(ids, default=0)) >= len(weight):
        raise UserError(
            f"The tokenizer gave token {largest}, and the model has embeddings for 0 to {len(weight) - 1}. "
            "Use the checkpoint's own tokenizer, or resize its embeddings."
        )
    return table(torch.tensor([ids], dtype=torch.long, device=weight.device))[0]
