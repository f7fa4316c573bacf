"""`flow train`, on one process or on all that `accelerate launch` starts."""

import os
import re
from contextlib import nullcontext
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import InitProcessGroupKwargs, broadcast_object_list, send_to_device
from torch import nn
from torch.utils.data import DataLoader

from mechinterp.accel.linear import trained_linear
from mechinterp.device import pick_device, pick_dtype, seeded, steady_attention
from mechinterp.errors import UserError
from mechinterp.flow.dit import DiT
from mechinterp.flow.folder import FlowFolder
from mechinterp.flow.layouts import name_of
from mechinterp.flow.report import loss_curve
from mechinterp.flow.settings import Training
from mechinterp.flow.symbols import Symbols
from mechinterp.flow.trained import read_features
from mechinterp.flow.training.batches import Batches
from mechinterp.flow.training.objective import Batch, FlowLoss
from mechinterp.flow.training.optimiser import Optimiser
from mechinterp.flow.training.preparing import prepare
from mechinterp.flow.training.recipe import Recipe
from mechinterp.progress import note, progress
from mechinterp.report.style import as_image

_MAX_READERS, _MAX_CURVE_POINTS, _MAX_SKIPPED = 8, 500, 3
_PATIENCE = timedelta(hours=6)  # the others wait while the first process checks a large corpus


def _accelerator(training: Training, device: str | None) -> Accelerator:
    chosen = pick_device(device)
    dtype = pick_dtype(None if training.precision == "auto" else training.precision, chosen)
    if not torch.distributed.is_initialized():
        AcceleratorState._reset_state(True)  # or an earlier call's device and precision would stay
    if chosen.index is not None and chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    backend = "gloo" if chosen.type == "cpu" else "nccl"
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1  # naming a backend starts a process group
    accelerator = Accelerator(
        cpu=chosen.type == "cpu",
        mixed_precision="bf16" if dtype == torch.bfloat16 else "no",
        kwargs_handlers=[InitProcessGroupKwargs(backend=backend, timeout=_PATIENCE)] if launched else [],
    )
    if training.batches_per_update % accelerator.num_processes:
        raise UserError(
            f"batches_per_update is {training.batches_per_update}, which {accelerator.num_processes} "
            "processes cannot share evenly."
        )
    return accelerator


def _batches(recipe: Recipe, folder: FlowFolder, accelerator: Accelerator) -> tuple[Batches, DiT]:
    """The first process prepares the folder, and hands the others the clips or its error."""
    prepared: list[Any] = [None]
    if accelerator.is_main_process:
        try:
            prepared = [prepare(recipe, folder)]
        except UserError as error:
            prepared = [error]
    if isinstance(outcome := broadcast_object_list(prepared)[0], UserError):
        raise outcome
    symbols, features = Symbols(folder.read_study()["symbols"]), read_features(folder, recipe.model)
    torch.manual_seed(recipe.training.seed)
    network = DiT(recipe.model, len(symbols), features.size).to(accelerator.device)
    return Batches(outcome[0], outcome[1], symbols, features, recipe.training), network


def _publish(folder: FlowFolder, optimiser: Optimiser, losses: list[float]) -> None:
    """What follows from a checkpoint: the averaged weights, and the loss curve."""
    folder.write_weights("model", optimiser.average)
    curve = pd.DataFrame({"update": np.arange(len(losses)) + 1, "loss": losses})
    curve = curve.groupby(curve.index // -(-len(losses) // _MAX_CURVE_POINTS)).agg(
        {"update": "max", "loss": "mean"}
    )
    folder.write_table("loss", curve)
    folder.write_file("loss.svg", as_image(loss_curve(curve).figure, "svg"))


def _gradients(
    accelerator: Accelerator, loss_of: nn.Module, batches: list[tuple[int, Batch | UserError]], seed: int
) -> float:
    """Add up this process's share of one update's gradients. Returns the loss over all processes."""
    total = torch.zeros((), device=accelerator.device)
    for part, (number, batch) in enumerate(batches, 1):
        if isinstance(batch, UserError):
            raise batch
        torch.manual_seed(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        with nullcontext() if part == len(batches) else accelerator.no_sync(loss_of):
            loss = loss_of(send_to_device(batch, accelerator.device)) / len(batches)
            accelerator.backward(loss)
        total += loss.detach()
    return accelerator.reduce(total, "mean").item()


def _train(recipe: Recipe, folder: FlowFolder, accelerator: Accelerator) -> None:
    training, is_main = recipe.training, accelerator.is_main_process
    batches, network = _batches(recipe, folder, accelerator)
    optimiser, losses = Optimiser(network, training), []
    if state := folder.read_checkpoint():
        optimiser.restore(state)
        losses = state["losses"].tolist()
        if is_main:  # a kill may have come between the checkpoint and what follows from it
            _publish(folder, optimiser, losses)
    loss_of = accelerator.prepare(FlowLoss(network, training))
    first, end = (update * training.batches_per_update for update in (len(losses), training.updates))
    numbers = range(first + accelerator.process_index, end, accelerator.num_processes)
    # Not torch's thread count, which launchers set to 1.
    cores = joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    readers = 0 if batches.in_memory else min(_MAX_READERS, cores)
    loader = zip(
        numbers,
        DataLoader(
            batches, None, sampler=numbers, num_workers=readers, pin_memory=accelerator.device.type == "cuda"
        ),
        strict=True,
    )

    kernels = trained_linear(network) if accelerator.mixed_precision == "no" else nullcontext()
    with kernels, progress("Training", training.updates, len(losses), shown=is_main) as advance:
        for update in range(len(losses), training.updates):
            own = list(islice(loader, training.batches_per_update // accelerator.num_processes))
            loss = _gradients(accelerator, loss_of, own, training.seed)
            losses.append(loss if optimiser.step(update) else np.nan)
            if np.isnan(losses[-1]) and is_main:
                note(f"Skipped update {update + 1}: its gradients are NaN or infinite.")
            if len(losses) >= _MAX_SKIPPED and np.isnan(losses[-_MAX_SKIPPED:]).all():
                raise UserError(
                    f"Training has diverged: {_MAX_SKIPPED} updates in a row were NaN or infinite. Any "
                    "checkpoint is kept. Start again with a lower learning_rate, or in float32."
                )
            advance(1)
            if is_main and (len(losses) % training.checkpoint_every == 0 or len(losses) == training.updates):
                folder.write_checkpoint(optimiser.state() | {"losses": torch.tensor(losses)})
                _publish(folder, optimiser, losses)


def train_flow(
    recipe: str | Path = "small", out: str | Path | None = None, device: str | None = None, **settings: Any
) -> Path:
    """Train a flow model into the folder `out`, or resume it. Keywords override the recipe's settings."""
    chosen = Recipe.read(recipe, **settings)
    if chosen.data is None:
        raise UserError(
            "Name the speech to train on with --data: a LibriTTS folder, or a CSV of audio and text."
        )
    name = re.sub(r"\W+", "-", f"flow {Path(recipe).stem} {name_of(chosen.model.layout)}")[:100]
    folder, accelerator = FlowFolder(out or Path("artifacts") / name), _accelerator(chosen.training, device)
    folder.require_ours_and_writable()
    lock = folder.locked(note) if accelerator.is_main_process else nullcontext()
    with lock, seeded(chosen.training.seed, accelerator.device), torch.enable_grad(), steady_attention():
        _train(chosen, folder, accelerator)
    accelerator.wait_for_everyone()
    return folder.path
