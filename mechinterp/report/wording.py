"""Numbers and findings in words, for the page and the terminal alike."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

TITLES = {
    "panel": "Panel",
    "hierarchical": "Hierarchical model",
    "behavior": "Counting",
    "extension": "Extension to k = 128",
    "period": "Period ladder",
    "shuffled": "Shuffled order",
    "punctuation": "Punctuation",
    "decoding": "Decoding",
    "likelihood": "Likelihood",
    "capacity": "Rank across checkpoints",
    "retention": "Retention across checkpoints",
    "late_minus_early": "Probes across checkpoints",
    "q": "q across checkpoints",
    "inside": "States across checkpoints",
    "rank": "Effective rank",
    "jacobian": "Per-repetition map",
    "probe": "Probes",
    "flatness": "Attention flatness",
    "pointing": "Pointing heads",
    "patching": "Patching",
    "counting": "Known copies",
    "vocabulary": "Vocabulary",
    "flow_scores": "Scores",
    "flow_updates": "Block calls",
    "flow_removal": "Call removal",
}
# The summary key of a section's headline estimate, and how to introduce it.
_ESTIMATES = {
    "rank": ("gap", "control minus repeated gain"),
    "jacobian": ("repeated", "q on repeated text"),
    "flatness": ("r", "r"),
    "likelihood": ("difference", "control minus repeated nats a token"),
    "capacity": ("mean", "mean gap"),
    "retention": ("mean", "mean difference"),
    "late_minus_early": ("mean", "mean difference"),
    "q": ("mean", "mean log ratio"),
}
# Columns in which published differences are smaller than the usual rounding.
_DECIMALS = {"wer": 2, "sim": 3, "utmos": 2, "real_time_factor": 4}


def is_missing(value: Any) -> bool:
    return value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value))


def cell(value: Any) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not isinstance(value, Real):
        return str(value)
    number = float(value)
    if number.is_integer():
        return f"{number:.0f}"
    return (
        f"{number:.1f}" if abs(number) >= 10 else f"{number:.2f}" if abs(number) >= 0.1 else f"{number:.2g}"
    )


def cells(table: pd.DataFrame) -> pd.DataFrame:
    """As people read them: rounded, on one line, and without the columns that are empty."""

    def written(column: pd.Series) -> pd.Series:
        decimals = _DECIMALS.get(str(column.name).removesuffix("_low").removesuffix("_high"))
        form = (
            cell if decimals is None else lambda value: "" if is_missing(value) else f"{value:.{decimals}f}"
        )
        return column.astype(object).map(lambda value: " ".join(form(value).split()))

    text = pd.DataFrame({name: written(table[name]) for name in table})
    return text.loc[:, (text != "").any()]


def estimate(values: Mapping[str, Any], name: str, unit: str = "") -> str:
    text = f"{cell(values[name])}{unit}"
    if is_missing(values.get("low")):
        return text
    return f"{text} [{cell(values['low'])}, {cell(values['high'])}]"


def _patching_detail(summary: Mapping[str, Any]) -> str:
    parts = [f"The positive control is {summary['positive_control']['verdict']}"]
    if not is_missing(summary["bound"]):
        moved = estimate(summary["share_of_transfer"], "mean")
        parts.append(
            f"the count moved by {moved} of a full transfer, with a 90% bound of {cell(summary['bound'])}"
        )
    if summary["exploratory"]:
        parts.append(f"this result is exploratory, since {', '.join(summary['exploratory_because'])}")
    return "; ".join(parts)


def finding(name: str, summary: Mapping[str, Any]) -> str:
    """One section's verdict, with its estimate or with the reason that there is none."""
    text = summary["verdict"]
    if name == "behavior" and not is_missing(summary["gap"]):
        text += (
            f". At k ≥ {summary['min_k']}, {summary['repeated_exact']} of {summary['repeated_n']} "
            f"repeated takes and {summary['control_exact']} of {summary['control_n']} controls were "
            f"exact: a gap of {estimate(summary, 'gap', ' points')}"
        )
    elif name == "panel" and "widest_interval" in summary:
        widest = summary["widest_interval"]
        text += (
            f". Checkpoints: {summary['checkpoints']}. Architectures: {summary['architectures']}. The gap is "
            f"{estimate(widest, 'gap', ' points')} by the widest interval ({widest['construction']}); the "
            f"mean checkpoint gap is {estimate(summary['checkpoint_mean'], 'gap')}, sign test p = "
            f"{cell(summary['sign_test_p'])}"
        )
    elif name in _ESTIMATES and not is_missing(summary.get(_ESTIMATES[name][0])):
        key, label = _ESTIMATES[name]
        text += f" ({label}: {estimate(summary, key)})"
    elif name == "patching":
        text += f". {_patching_detail(summary)}"
    elif name == "period":
        ratio = (
            "" if is_missing(summary["deficit_ratio"]) else f" (D(2)/D(1) = {cell(summary['deficit_ratio'])})"
        )
        text += f"{ratio}; odd periods: {summary['odd_periods']}"
    if summary.get("reason"):
        text += f"; {summary['reason']}"
    return f"{text[0].upper()}{text[1:]}."


def findings(summary: Mapping[str, Any]) -> list[str]:
    return [
        f"{title}: {finding(name, part)}"
        for name, title in TITLES.items()
        if isinstance(part := summary.get(name), Mapping) and "verdict" in part
    ]


def cautions(summary: Mapping[str, Any]) -> list[str]:
    """What was flagged or left out, so that nothing reaches an estimate unnoticed."""
    counting, q, rank = (summary.get(name, {}) for name in ("behavior", "jacobian", "rank"))
    patching = summary.get("patching", {})
    counts = {
        "Takes that ran out of budget": counting.get("hit_cap"),
        "Word items without their twin": len(
            (counting or summary.get("panel", {})).get("unpaired_items", ())
        ),
        "Empty or degenerate takes": counting.get("degenerate"),
        "Items left out as too long for the model": len(summary.get("past_limit", ())),
        "Takes with NaN or infinite states or logits": len(summary.get("not_finite", ())),
        "Takes with constant states": rank.get("constant_or_not_finite"),
        "Windows whose singular values did not converge": q.get("not_converged"),
        "Patched runs whose donor ended inside the window": patching.get("donor_short"),
        "Patched runs that ended inside the window": patching.get("cut_short"),
    }
    lines = [f"{what}: {count}." for what, count in counts.items() if count]
    if "covers" in summary and summary["method"] != "paper" and counting:  # a key that later releases lack
        lines.append(
            "These results are from release 0.2.1 or earlier, whose exclusions, rules and outcomes tables "
            "follow the paper's scoring. mechinterp analyze rewrites them by this run's."
        )
    return lines
