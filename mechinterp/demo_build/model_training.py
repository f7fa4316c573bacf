"""Train one Llama, then finish it twice: without long repeats, and with them."""

import copy
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import LlamaForCausalLM

from mechinterp.backbones.demo.lexicon import Lexicon
from mechinterp.demo_build.llama_training import Schedule, new_model, new_optimisers, train
from mechinterp.demo_build.utterances import training_batch

SCHEDULE = Schedule(growing_steps=7000, finishing_steps=3500, words_a_step=200)
LONG_RUN_SHARES = {"demo": 0.0, "demo-twin": 0.4}


def _loss(
    model: LlamaForCausalLM,
    lexicon: Lexicon,
    long_run_share: float,
    length: int,
    rows: int,
    rng: np.random.Generator,
) -> Float[Tensor, ""]:
    ids, labels = training_batch(lexicon, length, rows, long_run_share, rng)
    with torch.autocast("cpu", torch.bfloat16):
        return model(ids, labels=labels, use_cache=False).loss


def train_models(lexicon: Lexicon) -> Iterator[tuple[str, LlamaForCausalLM]]:
    torch.manual_seed(0)
    shared = new_model(lexicon)
    shared_optimisers = new_optimisers(shared, torch.optim.Muon)
    growing, finishing = range(SCHEDULE.growing_steps), range(SCHEDULE.growing_steps, SCHEDULE.steps)
    train(
        shared, shared_optimisers, partial(_loss, shared, lexicon, 0.0), SCHEDULE, growing, "Shared training"
    )
    for name, share in LONG_RUN_SHARES.items():
        model, optimisers = copy.deepcopy((shared, shared_optimisers))
        loss = partial(_loss, model, lexicon, share)
        train(model, optimisers, loss, SCHEDULE, finishing, f"Finishing {name}")
        yield name, model
