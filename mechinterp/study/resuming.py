"""Whether a plan may go on in a folder that an earlier plan has worked in."""

from typing import Any

from mechinterp.errors import UserError
from mechinterp.sampling import Sampling
from mechinterp.store.run_folder import RunFolder
from mechinterp.study.locations import located

FRAMES = "frames"  # the folder of generated tokens
Plan = dict[str, Any]


def read_plan(folder: RunFolder) -> Plan:
    try:
        return located(folder.read_study(), folder.path)
    except KeyError as error:
        raise UserError(f"{folder.study_path} is damaged: it has no {error.args[0]}.") from error


def differences(old: Plan, new: Plan, has_states: bool) -> list[str]:
    """The changes that would make new takes or states unlike those already in the folder."""
    sampled = Sampling().model_dump() | old["sampling"]  # a setting that an earlier version lacked was off
    pairs = [
        ("checkpoint revision", old["model"]["revision"], new["model"]["revision"]),
        ("precision", old["model"]["dtype"], new["model"]["dtype"]),
        ("method", old["settings"]["method"], new["settings"]["method"]),
        *((name, sampled.get(name), value) for name, value in new["sampling"].items()),
    ]
    if pairs[0][1] != pairs[0][2]:
        pairs.insert(0, ("model", old["settings"]["name"], new["settings"]["name"]))
    if has_states:
        pairs += [(name, old["capture"][name], value) for name, value in new["capture"].items()]
    described = {
        "text": "text",
        "target": "target",
        "max_frames": "budget in frames",
        "oracle_s": "oracle duration",
    }
    for item_id, item in new["items"].items():
        if was := old["items"].get(item_id):
            pairs += [
                (f"the {what} of {item_id}", was.get(key), item.get(key)) for key, what in described.items()
            ]
    return [f"{name} was {was!r} and is now {now!r}" for name, was, now in pairs if was != now]


def require_same(folder: RunFolder, old: Plan, new: Plan) -> None:
    if changed := differences(old, new, bool(folder.states_files())):
        more = f" (and {len(changed) - 3} more)" if len(changed) > 3 else ""
        raise UserError(f"Cannot resume {folder.path}: {'; '.join(changed[:3])}{more}. Choose another --out.")


def continued(folder: RunFolder, plan: Plan) -> Plan:
    """The plan with what the folder's finished work rests on. A folder without any binds nothing."""
    if not folder.study_path.exists():
        return plan
    old = read_plan(folder)
    if not folder.has_records(FRAMES) and "design" not in old["frozen"]:
        return plan
    require_same(folder, old, plan)
    return plan | {
        "items": old["items"] | plan["items"],
        "judges": old["judges"] | plan["judges"],
        "frozen": old["frozen"],
    }
