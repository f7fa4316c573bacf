"""The capture stage: teacher-force the takes that have no stored states."""

import shutil
from collections.abc import Iterator

from mechinterp.api import record
from mechinterp.backbones.protocol import autoregressive
from mechinterp.errors import UserError
from mechinterp.progress import note, progress
from mechinterp.runs.workspace import Workspace, stage
from mechinterp.store.states import DamagedFileError, States
from mechinterp.take import Take

_MAX_FILE_BYTES, _MAX_FILE_TAKES = 1 << 30, 32


def set_aside_unusable_states(work: Workspace) -> None:
    for path in work.folder.states_files():
        try:
            fault = "" if work.holds_current_states(path) else "holds the states of other takes"
        except DamagedFileError:
            fault = "is damaged"
        if fault:
            work.folder.set_aside(path)
            note(f"{path} {fault}. It has been moved to outdated/, and its takes will be captured again.")


def _stored_ids(work: Workspace) -> set[str]:
    set_aside_unusable_states(work)
    with States(work.folder.states_files()) as states:
        return set(states)


def _bytes_of(work: Workspace, take: Take) -> int:
    model, chosen = autoregressive(work.model), work.plan.capture
    config = model.stack_config
    size = len(chosen.layers) * config.hidden_size * model.dtype.itemsize
    if chosen.attention_layers:
        columns = len(model.prompt_as_loaded(take.text).text_positions)
        size += len(chosen.attention_layers) * config.num_attention_heads * columns * 4
    return len(take.frames) * (size + 4 * config.hidden_size * work.method.final_norm)


def _files(takes: list[Take], sizes: dict[str, int]) -> Iterator[list[Take]]:
    group: list[Take] = []
    for take in takes:
        group.append(take)
        if len(group) == _MAX_FILE_TAKES or sum(sizes[t.id] for t in group) > _MAX_FILE_BYTES:
            yield group
            group = []
    if group:
        yield group


@stage
def capture(work: Workspace) -> None:
    if not work.has_frames:
        raise UserError(f"{work.study.name} makes a whole utterance at once, so it has no states to capture.")
    stored, made = _stored_ids(work), work.generated_takes()
    if not made:
        raise UserError(f"{work.path} has no takes yet. Run: mechinterp synthesize {work.path}")
    pending = [made[t] for t in work.to_capture if t in made and t not in stored]
    if not pending:
        return
    pending.sort(key=lambda take: -len(take.frames))
    sizes = {take.id: _bytes_of(work, take) for take in pending}
    if (needed := sum(sizes.values())) > (free := shutil.disk_usage(work.path).free):
        raise UserError(
            f"The states need {needed / 1e9:.1f} GB, and {work.path} has {free / 1e9:.1f} GB free. "
            "Free some space, or list fewer layers or attention_layers."
        )
    with progress("Capturing", len(pending)) as advance:
        for takes in _files(pending, sizes):
            path = work.folder.new_states_file(take.id for take in takes)
            record(
                work.model,
                takes,
                path,
                **dict(work.plan.capture),
                final=work.method.final_norm,
                on_finish=advance,
            )
