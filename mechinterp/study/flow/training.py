"""`flow train`, on one process or on all that `accelerate launch` starts."""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, send_to_device
from torch.utils.data import DataLoader

from mechinterp.backbones.trained_flow import read_features
from mechinterp.compute.device import pick_device, pick_dtype
from mechinterp.errors import UserError
from mechinterp.flow.dit import DiT
from mechinterp.flow.layouts import name_of
from mechinterp.flow.objective import FlowLoss
from mechinterp.flow.optimiser import Optimiser
from mechinterp.flow.settings import Training
from mechinterp.flow.symbols import Symbols
from mechinterp.store.flow_folder import FlowFolder
from mechinterp.study.flow.batches import Batches
from mechinterp.study.flow.preparing import prepare
from mechinterp.study.flow.recipe import Recipe
from mechinterp.study.progress import progress

_MAX_READERS, _MAX_CURVE_POINTS = 8, 500


def _accelerator(training: Training, device: str | None) -> Accelerator:
    chosen = pick_device(device)
    dtype = pick_dtype(None if training.precision == "auto" else training.precision, chosen)
    accelerator = Accelerator(
        cpu=chosen.type == "cpu", mixed_precision="bf16" if dtype == torch.bfloat16 else "no"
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
    from mechinterp.report.figures import loss_curve
    from mechinterp.report.style import as_image

    folder.write_weights("model", optimiser.average)
    curve = pd.DataFrame({"update": np.arange(len(losses)) + 1, "loss": losses})
    curve = curve.groupby(curve.index // -(-len(losses) // _MAX_CURVE_POINTS)).agg(
        {"update": "max", "loss": "mean"}
    )
    folder.write_table("loss", curve)
    folder.write_file("loss.svg", as_image(loss_curve(curve).figure, "svg"))


def train_flow(
    recipe: str | Path = "small", out: str | Path | None = None, device: str | None = None, **settings: Any
) -> Path:
    """Train a flow model into the folder `out`, or resume it. Keywords override the recipe's settings."""
    chosen = Recipe.read(recipe, **settings)
    name = re.sub(r"\W+", "-", f"flow {Path(recipe).stem} {name_of(chosen.model.layout)}")[:100]
    folder, training = FlowFolder(out or Path("artifacts") / name), chosen.training
    accelerator = _accelerator(training, device)
    with (
        torch.random.fork_rng([accelerator.device] * (accelerator.device.type == "cuda")),
        torch.enable_grad(),
    ):
        batches, network = _batches(chosen, folder, accelerator)
        optimiser, losses = Optimiser(network, training), []
        if state := folder.read_checkpoint():
            optimiser.restore(state)
            losses = state["losses"].tolist()
        loss_of = accelerator.prepare(FlowLoss(network, training))
        share = training.batches_per_update // accelerator.num_processes
        first, end = (update * training.batches_per_update for update in (len(losses), training.updates))
        numbers = range(first + accelerator.process_index, end, accelerator.num_processes)
        readers = 0 if batches.in_memory else min(_MAX_READERS, torch.get_num_threads())
        loader = zip(numbers, DataLoader(batches, None, sampler=numbers, num_workers=readers), strict=True)

        with progress(
            "Training", training.updates, len(losses), shown=accelerator.is_main_process
        ) as advance:
            for update in range(len(losses), training.updates):
                total = torch.zeros((), device=accelerator.device)
                for part in range(share):
                    number, batch = next(loader)
                    if isinstance(batch, UserError):
                        raise batch
                    torch.manual_seed(np.random.SeedSequence([training.seed, number]).generate_state(1)[0])
                    with nullcontext() if part == share - 1 else accelerator.no_sync(loss_of):
                        loss = loss_of(send_to_device(batch, accelerator.device)) / share
                        accelerator.backward(loss)
                    total += loss.detach()
                if not optimiser.step(update):
                    raise UserError(
                        f"The gradients are NaN or infinite at update {update + 1}. Any checkpoint is kept. "
                        'Try a lower learning_rate, or precision = "float32".'
                    )
                losses.append(accelerator.reduce(total, "mean").item())
                advance(1)
                if accelerator.is_main_process and (
                    len(losses) % training.checkpoint_every == 0 or len(losses) == training.updates
                ):
                    folder.write_checkpoint(optimiser.state() | {"losses": torch.tensor(losses)})
                    _publish(folder, optimiser, losses)
    if accelerator.is_main_process and not numbers:  # a kill may have come between the last two writes
        _publish(folder, optimiser, losses)
    accelerator.wait_for_everyone()
    return folder.path
