"""`generate`, `record` and `logits`: the engine and the store, joined for use from Python."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from mechinterp.backbones.protocol import Line, Model, Synthesiser, autoregressive
from mechinterp.device import dtype_name
from mechinterp.engine.batching import checked_text
from mechinterp.engine.control import Chooser, Controller
from mechinterp.engine.hooks import Intervention
from mechinterp.engine.points import PATTERN, checked_layers
from mechinterp.engine.render import render
from mechinterp.engine.rows import Job
from mechinterp.engine.teacher import checked_take, teacher_force
from mechinterp.errors import UserError
from mechinterp.recording import write_captures
from mechinterp.repair import Repair
from mechinterp.repair.performing import repaired_batches, repaired_clips
from mechinterp.sampling import Sampling, noise_key
from mechinterp.store.places import label
from mechinterp.store.states import adding_states
from mechinterp.take import Take


def _listed(texts: str | Iterable[str], seeds: int | Iterable[int]) -> tuple[list[str], list[int]]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    seeds = list(seeds) if isinstance(seeds, Iterable) else [seeds]
    if not all(isinstance(seed, Integral) for seed in seeds) or len(set(seeds)) < len(seeds):
        raise UserError(f"seeds must be distinct whole numbers, not {seeds}.")
    return [checked_text(text) for text in texts], [int(seed) for seed in seeds]


def generate(
    model: Model,
    texts: str | Iterable[str],
    seeds: int | Iterable[int] = (0,),
    max_frames: int | Iterable[int] = 2048,
    sampling: Sampling | None = None,
    edits: Sequence[Intervention] = (),
    batch_size: int | None = None,
    repair: str | Repair | None = None,
    controller: Controller | Chooser | None = None,
    **changes: Any,
) -> list[Take]:
    """One take for each text and seed: every seed of the first text, then of the second.

    `max_frames` is one budget, or one for each text. Sampling follows the checkpoint unless
    `sampling` replaces it, or keywords such as `temperature=0` or `top_p=0.9` change it. `repair` is
    "treadmill" or "split", for texts that repeat themselves; `controller` steers each take as it is made.
    """
    texts, seeds = _listed(texts, seeds)
    model = autoregressive(model)
    budgets = list(max_frames) if isinstance(max_frames, Iterable) else [max_frames] * len(texts)
    if len(budgets) != len(texts):
        raise UserError(f"max_frames has {len(budgets)} budgets for {len(texts)} texts.")
    if not all(isinstance(budget, Integral) and budget > 0 for budget in budgets):
        raise UserError(f"max_frames must be whole numbers from 1 up, not {max_frames}.")
    sampling = (sampling or model.sampling).updated(**changes)
    # The text's digest keeps ids from separate calls apart, so they can share a states file.
    jobs = [
        Job(f"{i}-{noise_key(text, 0) % 16**6:06x}_s{seed}", text, seed, int(budget), controller)
        for i, (text, budget) in enumerate(zip(texts, budgets, strict=True))
        for seed in seeds
    ]
    takes: dict[int, Take] = {}
    for batch in repaired_batches(model, jobs, sampling, edits, repair, batch_size=batch_size):
        takes |= batch
        for take in (take for take in batch.values() if take.not_finite):
            raise UserError(
                f"The model's logits became NaN or infinite on {take.text[:40]!r}. Check its weights and "
                "any edit, or try float32."
            )
    return [takes[i] for i in range(len(jobs))]


def speak(
    model: Model,
    texts: str | Iterable[str],
    seeds: int | Iterable[int] = (0,),
    seconds: float | None = None,
    max_frames: int = 2048,
    repair: str | Repair | None = None,
    **changes: Any,
) -> list[Any]:
    """Audio at `model.sample_rate` from any model, in the order of `generate`; a `text:` model gives text.

    `seconds` sets the duration of a flow model, and `max_frames` the budget of an autoregressive one.
    """
    if seconds is not None and not (isinstance(model, Synthesiser) and model.takes_duration):
        raise UserError(f"{model.name} cannot be given a duration.")
    if seconds is not None and not 0 < seconds < float("inf"):
        raise UserError(f"seconds must be above 0, not {seconds}.")
    if not isinstance(model, Synthesiser):
        takes = generate(
            backbone := autoregressive(model), texts, seeds, max_frames, repair=repair, **changes
        )
        for take in takes:  # audio alone would not show these
            if repair and take.hit_cap:
                message = f"{take.text[:40]!r} was cut off after {len(take.frames)} frames. Raise max_frames."
                warnings.warn(message, stacklevel=2)
            elif take.gave_up and not repair:
                warnings.warn(f"{take.text[:40]!r} is unfinished, since {take.gave_up}.", stacklevel=2)
        return [render(backbone, take) for take in takes]
    texts, seeds = _listed(texts, seeds)
    lines = [Line(text, seed, seconds) for text in texts for seed in seeds]
    batches = repaired_clips(model, lines, model.sampling.updated(**changes), repair)
    clips = {place: spoken.audio for batch in batches for place, spoken in batch.items()}
    return [clips[place] for place in range(len(lines))]


def record(
    model: Model,
    takes: Take | Iterable[Take],
    path: str | Path,
    layers: Iterable[int | str] | None = None,
    attention_layers: Iterable[int | str] = (),
    edits: Sequence[Intervention] = (),
    final: bool = False,
    on_finish: Callable[[int], None] = lambda count: None,
) -> Path:
    """Teacher-force `takes` into an HDF5 file: every block's output, unless `layers` says which.

    They join the takes that the file holds, and replace any with the same id. `final` also stores the
    last block's output after the final norm.
    """
    model = autoregressive(model)
    takes = [checked_take(take) for take in (takes if isinstance(takes, Iterable) else [takes])]
    for take_id, count in Counter(take.id for take in takes).items():
        if count > 1 or not isinstance(take_id, str) or not take_id:
            raise UserError(f"Take ids must be distinct, non-empty strings; {take_id!r} is not.")
    blocks = checked_layers(model, list(range(len(model.blocks)) if layers is None else layers))
    attending = checked_layers(model, list(attention_layers), PATTERN)
    with adding_states(
        Path(path),
        [take.id for take in takes],
        model=label(model.name),
        revision=model.revision,
        dtype=dtype_name(model.dtype),
        layers=blocks,
        attention_layers=attending,
    ) as writer:
        write_captures(writer, teacher_force(model, takes, blocks, attending, edits, final), on_finish)
    return Path(path)
