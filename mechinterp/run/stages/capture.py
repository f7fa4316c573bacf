"""The capture stage: teacher-force the takes that have no stored states."""

import shutil
from collections.abc import Iterator

from mechinterp.errors import UserError
from mechinterp.store.states import DamagedFileError, States
from mechinterp.api import record
from mechinterp.progress import note, progress
from mechinterp.run.run import Run, stage
from mechinterp.take import Take

_MAX_FILE_BYTES, _MAX_FILE_TAKES = 1 << 30, 32


def set_aside_unusable_states(run: Run) -> None:
    for path in run.folder.states_files():
        try:
            fault = "" if run.holds_current_states(path) else "holds the states of other takes"
        except DamagedFileError:
            fault = "is damaged"
        if fault:
            run.folder.set_aside(path)
            note(f"{path} {fault}. It has been moved to outdated/, and its takes will be captured again.")


def _stored_ids(run: Run) -> set[str]:
    set_aside_unusable_states(run)
    with States(run.folder.states_files()) as states:
        return set(states)


def _bytes_of(run: Run, take: Take) -> int:
    model, chosen = run.model, run.plan["capture"]
    config = model.stack.config.get_text_config()
    size = len(chosen["layers"]) * config.hidden_size * model.dtype.itemsize
    if chosen["attention_layers"]:
        columns = len(model.prompt(take.text).text_positions)
        size += len(chosen["attention_layers"]) * config.num_attention_heads * columns * 4
    return len(take.frames) * (size + 4 * config.hidden_size * (run.study.method == "paper"))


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
def capture(run: Run) -> None:
    if not run.has_states:
        raise UserError(f"{run.study.name} makes a whole utterance at once, so it has no states to capture.")
    stored, made, study = _stored_ids(run), run.generated_takes(), run.study
    if not made:
        raise UserError(f"{run.path} has no takes yet. Run: mechinterp synthesize {run.path}")
    pending = [made[t] for t in run.to_capture if t in made and t not in stored]
    if not pending:
        return
    pending.sort(key=lambda take: -len(take.frames))
    sizes = {take.id: _bytes_of(run, take) for take in pending}
    if (needed := sum(sizes.values())) > (free := shutil.disk_usage(run.path).free):
        raise UserError(
            f"The states need {needed / 1e9:.1f} GB, and {run.path} has {free / 1e9:.1f} GB free. "
            "Free some space, or list fewer layers or attention_layers."
        )
    with progress("Capturing", len(pending)) as advance:
        for takes in _files(pending, sizes):
            path = run.folder.new_states_file(take.id for take in takes)
            record(
                run.model,
                takes,
                path,
                **run.plan["capture"],
                final=study.method == "paper",
                on_finish=advance,
            )
