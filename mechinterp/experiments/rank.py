"""Capacity gain: how fast effective rank grows with ln k, in each arm.

A lower gain for repeated text shows that its states are less varied. It does not show that this
causes miscounting: the same word spoken again is less varied whether or not it is counted.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module

import numpy as np
import pandas as pd

from mechinterp.analysis.across import across, by_checkpoint
from mechinterp.analysis.rank import effective_ranks, thinned, window_ranks
from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import ARMS, word_arms
from mechinterp.analysis.stored import Store, captured, states_at
from mechinterp.method import DEFAULT, Method
from mechinterp.report.sections import Plot, Section
from mechinterp.report.style import ARM_STYLES, GUIDE, K_LABEL, Axes, figure, log_ticks
from mechinterp.report.wording import headline
from mechinterp.runs.experiment import Experiment
from mechinterp.runs.workspace import Workspace
from mechinterp.stats.intervals import Estimate, clustered
from mechinterp.stimuli import CONTROL, REPEATED

MIN_FRAMES, MAX_WINDOW = 24, 64
_MIN_ROWS, _MIN_ROWS_FOR_RATIO, _MIN_COUNTS = 8, 12, 4
_DRAWS = 2000
_TOKEN_COVARIATES = ("distinct_share", "repeat_share", "frames")
Slope = Callable[[pd.DataFrame], float]


def rank_layers(stored: Sequence[int]) -> list[int]:
    """The paper's choice among the stored layers: of four evenly spaced, the deepest 40%."""
    last = len(stored) - 1
    picks = sorted(set(np.linspace(0, last, 4).astype(int)))
    return [sorted(stored)[i] for i in picks if not last or i / last > 0.6]


def measure_ranks(
    takes: pd.DataFrame, store: Store, method: Method, device: str | None = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Ranks by (take, layer), and by (take, layer, window) with one window length for all."""
    length = int(min(takes.frames.min(), MAX_WINDOW))
    wholes, windows = [], []
    for take_id in takes.take_id:
        stored = store[take_id]
        tokens = stored.frames.reshape(len(stored.frames), -1)[:, 0]
        diversity = {
            "distinct_share": len(set(tokens)) / len(tokens),
            "repeat_share": float(np.mean(tokens[1:] == tokens[:-1])),
        }
        for layer in stored.layers:
            hidden = states_at(stored, layer, method)
            ranks = window_ranks(hidden, length, device)
            deep = layer in rank_layers(stored.layers)
            whole = (
                float(effective_ranks(thinned(hidden), device)) if deep or method.whole_take_rank else np.nan
            )
            row = {"take_id": take_id, "layer": layer, "rank_layer": deep, "window_frames": length}
            wholes.append(row | {"windowed": ranks.mean(), "whole": whole} | diversity)
            windows += [(take_id, layer, i, rank, 1 / len(ranks)) for i, rank in enumerate(ranks)]
    about = takes[["take_id", "family", "template", "k", "seed", "frames", "outcome", "unmeasurable"]]
    by_window = pd.DataFrame(windows, columns=["take_id", "layer", "window", "rank", "weight"])
    return about.merge(pd.DataFrame(wholes)), about[["take_id", "family", "template", "k"]].merge(by_window)


def whole_take_gain(rows: pd.DataFrame, covariates: Sequence[str] = (), min_rows: int = _MIN_ROWS) -> float:
    """The paper's gain: the least-squares slope of whole-take rank on ln k."""
    if len(rows) < min_rows or rows.k.nunique() < _MIN_COUNTS:
        return np.nan
    design = np.column_stack([np.log(rows.k.to_numpy(float)), *(rows[c].to_numpy(float) for c in covariates)])
    design -= design.mean(0)
    scale = design.std(0)
    design = design[:, scale > 0] / scale[scale > 0]
    if (
        np.linalg.matrix_rank(design) == np.linalg.matrix_rank(design[:, 1:])
        if design.shape[1] > 1
        else False
    ):
        return np.nan  # the covariates already determine k
    return float(np.linalg.lstsq(design, rows.whole - rows.whole.mean())[0][0] / scale[0])


def windowed_gain(rows: pd.DataFrame) -> float:
    """Our gain: the slope of window rank on ln k, among windows at the same frames and layer.

    One window length removes what duration alone would give, and comparing like positions removes
    what a position code would. Each take has a total weight of one.
    """
    if (rows.window == 0).sum() < _MIN_ROWS or rows.k.nunique() < _MIN_COUNTS:
        return np.nan
    cell = pd.factorize(rows.window.to_numpy() * 4096 + rows.layer.to_numpy())[0]
    weight = rows.weight.to_numpy()

    def centred(values: np.ndarray) -> np.ndarray:
        return values - (np.bincount(cell, weight * values) / np.bincount(cell, weight))[cell]

    x, y = centred(np.log(rows.k.to_numpy(float))), centred(rows["rank"].to_numpy())
    return round(float((weight * x) @ y / ((weight * x) @ x)), 6)  # rounding error is not a gain


def _gains(rows: pd.DataFrame, slope: Slope, method: Method) -> dict[str, Estimate]:
    """Each arm's gain, and the gap: control minus repeated."""

    def of(family: str) -> Slope:
        return lambda sample: slope(sample[sample.family == family])

    statistics = {arm: of(family) for arm, family in ARMS.items()}
    statistics["gap"] = lambda sample: of(CONTROL)(sample) - of(REPEATED)(sample)
    too_few = Estimate(reason=f"needs {_MIN_ROWS} rows and {_MIN_COUNTS} distinct k in an arm")
    return {
        name: clustered(rows, "template", statistic, method, _DRAWS)
        if np.isfinite(statistic(rows))
        else too_few
        for name, statistic in statistics.items()
    }


def confound_ratios(wholes: pd.DataFrame) -> dict[str, float]:
    """Repeated over control whole-take gain: raw, adjusted for token diversity, and correct-only."""
    variants = {
        "raw": (wholes, ()),
        "adjusted": (wholes, _TOKEN_COVARIATES),
        "correct_only": (wholes[wholes.outcome == "correct"], ()),
    }
    ratios = {}
    for name, (rows, covariates) in variants.items():
        repeated, control = (
            whole_take_gain(rows[rows.family == family], covariates, _MIN_ROWS_FOR_RATIO)
            for family in ARMS.values()
        )
        ratios[name] = repeated / control if control else np.nan
    return ratios


def _arm_table(wholes: pd.DataFrame, gains: dict[str, Estimate]) -> pd.DataFrame:
    table = []
    for arm, family in ARMS.items():
        rows = wholes[wholes.family == family]
        rows = rows.assign(log_frames=np.log(rows.frames.astype(float)))
        table.append(
            {
                "arm": arm,
                **gains[arm].named("gain"),
                "whole_take_gain": whole_take_gain(rows),
                "whole_take_gain_given_length": whole_take_gain(rows, ["log_frames"]),
                "ceiling": rows.whole[rows.k >= rows.k.max() / 2].median() if len(rows) else np.nan,
            }
        )
    return pd.DataFrame(table)


def _verdict(gap: Estimate) -> str:
    if gap.reason:
        return "not estimated"
    if not gap.excludes_zero:
        return "no difference in capacity gain shown"
    return f"rank gains {'less' if gap.value > 0 else 'more'} with k on repeated text than on controls"


def capacity(
    takes: pd.DataFrame, store: Store, method: Method = DEFAULT, device: str | None = None
) -> Result:
    rows = word_arms(captured(takes, store, method), min_k=2)
    short = rows.frames < MIN_FRAMES
    if short.all():
        return Result.missing(f"no captured word take has {MIN_FRAMES} frames")
    wholes, windows = measure_ranks(rows[~short], store, method, device)
    undefined = set(wholes.take_id[wholes.windowed.isna() | (wholes.rank_layer & wholes.whole.isna())])
    usable, windows = (table[~table.take_id.isin(undefined)] for table in (wholes, windows))
    ratios = confound_ratios(usable[usable.rank_layer])
    basis, slope = windows, windowed_gain
    if method.whole_take_rank:
        basis = usable = usable[~usable.unmeasurable]
        slope = whole_take_gain
    deep = usable[usable.rank_layer]
    gains = _gains(basis[basis.layer.isin(deep.layer)], slope, method)
    by_layer = [
        {"layer": layer, "arm": arm, **estimate.named("gain")}
        for layer, part in basis.groupby("layer")
        for arm, estimate in _gains(part, slope, method).items()
    ]
    summary = {
        **gains["gap"].named("gap"),
        **{f"{arm}_gain": gains[arm].value for arm in ARMS},
        "ratios": ratios,
        "layers": sorted(set(deep.layer)),
        "window_frames": int(wholes.window_frames.iloc[0]),
        "too_short": int(short.sum()),
        "constant_or_not_finite": len(undefined),
        "verdict": _verdict(gains["gap"]),
    }
    tables = {
        "rank": wholes,
        "rank_gain": _arm_table(deep, gains),
        "rank_layers": pd.DataFrame(by_layer),
    }
    return Result(tables, summary)


@figure
def rank_by_k(ranks: pd.DataFrame, ax: Axes) -> None:
    """From `rank`."""
    deep = ranks[ranks.rank_layer]
    for name, family in ARMS.items():
        per_take = deep[deep.family == family].groupby(["k", "take_id"]).windowed.mean().groupby("k")
        ax.plot(per_take.mean(), label=name, **ARM_STYLES[name])
        low, high = per_take.quantile(0.25), per_take.quantile(0.75)
        ax.fill_between(low.index, low, high, color=ARM_STYLES[name]["color"], alpha=0.12, linewidth=0)
    log_ticks(ax, ranks.k, K_LABEL)
    ax.set_ylabel(f"Effective rank of {ranks.window_frames.iloc[0]} frames")


@figure
def gain_by_layer(gains: pd.DataFrame, ax: Axes) -> None:
    """From `rank_layers`."""
    for shift, name in zip((-0.08, 0.08), ARMS, strict=True):
        rows = gains[gains.arm == name]
        ax.plot(rows.layer + shift, rows.gain, label=name, **ARM_STYLES[name])
        ax.vlines(rows.layer + shift, rows.low, rows.high, color=ARM_STYLES[name]["color"])
    ax.axhline(0, **GUIDE)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="Layer", ylabel="Rank gained per unit of ln k")


def _run(work: Workspace) -> Result:
    on_gpu = work.plan.model.device == "cuda" and import_module("torch").cuda.is_available()
    return capacity(work.flagged, work.states, work.method, "cuda" if on_gpu else None)


def _pool(runs: Mapping[str, Result], method: Method) -> Result:
    table = by_checkpoint(runs, "rank", capacity_gap="gap", window_frames="window_frames")
    summary = across(table.capacity_gap, method, "controls gain more rank")
    if not method.whole_take_rank and table.window_frames.nunique() > 1:
        summary |= Estimate(reason="the rank windows differ in length, so the gaps have no mean").named(
            "mean"
        )
    return Result({"inside": table}, {"capacity": summary})


_LIMIT = "One word said again is less varied, counted or not, so low rank need not cause miscounting."
_SECTIONS = (
    Section(
        "rank",
        "Effective rank",
        _LIMIT,
        ("rank_gain", "rank_layers"),
        (
            Plot(rank_by_k, "rank", "Mean over takes at the deep layers; the band holds the middle half."),
            Plot(gain_by_layer, "rank_layers", "Capacity gain at each layer, with 95% intervals."),
        ),
        headline("gap", "control minus repeated gain"),
        {"constant_or_not_finite": "Takes with constant states"},
    ),
    Section("capacity", "Rank across checkpoints", _LIMIT, ("inside",), detail=headline("mean", "mean gap")),
)
RANK = Experiment(_run, _SECTIONS, default=True, needs_states=True, pool=_pool)
