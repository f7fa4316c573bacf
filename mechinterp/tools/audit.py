"""How well a judge counts, on audio whose count is known because we assembled it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from mechinterp.analysis.result import Result
from mechinterp.errors import UserError
from mechinterp.judge import DEFAULT_JUDGE
from mechinterp.judge.counts import count_units
from mechinterp.progress import progress
from mechinterp.report.sections import Plot, Section
from mechinterp.report.style import GUIDE, Axes, figure, log_ticks, other_style
from mechinterp.runs import selection
from mechinterp.stimuli import CONTROL, REPEATED, Item
from mechinterp.stimuli.item import Carrier
from mechinterp.store.listing import composed
from mechinterp.store.places import distinct_labels

if TYPE_CHECKING:
    from mechinterp.judge.records import Judge

Audio = Float[np.ndarray, " sample"]
RATE = 16_000
VOICES = ("en_US-john-medium",)
COUNTS = (2, 4, 8, 16, 32)
_GAP_S = 0.25
_MIN_SHARE_HEARD = 0.05
_LIST_LENGTH, _LIST_ROUNDS = 8, 3


def trimmed(clip: Audio) -> Audio:
    loud = np.flatnonzero(np.abs(clip) > 0.01 * np.abs(clip).max(initial=0))
    return clip[loud[0] : loud[-1] + 1] if len(loud) else clip


def joined(clips: Sequence[Audio], gap_s: float) -> Audio:
    spaced = [np.pad(trimmed(clip), (0, int(gap_s * RATE))) for clip in clips]
    return np.pad(np.concatenate(spaced), int(_GAP_S * RATE)).astype(np.float32)


def _bare_item(words: Sequence[str]) -> Item:
    return Carrier("audit", "", words[0], "", ()).item("audit", words)


def _heard(judge: "Judge", audio: Audio, item: Item) -> tuple[str, list[str] | None]:
    from mechinterp.judge.hearing import hear

    hearing = hear(judge, audio, RATE, item)
    return hearing.transcript, None if hearing.words is None else [word.word for word in hearing.words]


def _trials(say: Callable[[str], Audio], items: Sequence[Item], words: Sequence[str]) -> Iterator[tuple]:
    """(kind, a text, the word that it holds once, its audio, the gap between copies)."""
    for item in items:
        if (item.family, item.k) == (REPEATED, 1):
            yield "sentence", item.text, item.target, say(item.text), _GAP_S
        elif (item.family, item.k) == (CONTROL, 2):
            yield "control", item.text, item.units[0], say(item.text), _GAP_S
    for word in words:
        clip = say(word)
        yield "word", word, word, clip, _GAP_S
        yield "back-to-back", word, word, clip, 0.0


def concatenation_audit(
    judge: "Judge", trials: Sequence[tuple], counts: Sequence[int]
) -> list[dict[str, Any]]:
    rows = []
    with progress("Counting known copies", len(trials) * len(counts)) as advance:
        for kind, text, word, clip, gap_s in trials:
            for n in counts:
                item = replace(_bare_item([word] * n), text=text)
                row: dict[str, Any] = {"kind": kind, "word": word, "true": n, "error": ""}
                try:
                    counted = count_units(item, *_heard(judge, joined([clip] * n, gap_s), item))
                    row |= {"count": counted.count, "count_a": counted.count_a}
                except (RuntimeError, IndexError) as error:  # a crash is not a count of zero
                    row |= {
                        "count": np.nan,
                        "count_a": np.nan,
                        "error": str(error).partition("\n")[0],
                    }
                rows.append(row)
                advance(1)
    return rows


def vocabulary_audit(
    judge: "Judge", say: Callable[[str], Audio], words: Sequence[str]
) -> list[dict[str, Any]]:
    """Is each word heard when it is certainly there, among a few others, in several orders?"""
    rng, rows = np.random.default_rng(0), []
    with progress("Listening for each word", _LIST_ROUNDS * len(words)) as advance:
        for _ in range(_LIST_ROUNDS):
            for group in np.array_split(rng.permutation(words), -(-len(words) // _LIST_LENGTH)):
                heard = _heard(
                    judge, joined([say(word) for word in group], _GAP_S), _bare_item(group.tolist())
                )
                for word in group.tolist():
                    counted = count_units(_bare_item([word]), *heard)
                    rows.append(
                        {
                            "word": word,
                            "heard": counted.count > 0,
                            "in_transcript": counted.count_a > 0,
                        }
                    )
                advance(len(group))
    return rows


def _clip_voice(folder: Path) -> tuple[Callable[[str], Audio], list[str]]:
    from scipy.signal import resample_poly

    from mechinterp.store.audio import clips_in, read_clip

    paths = clips_in(folder)
    if not paths:
        raise UserError(f"{folder} holds no clips. Each should be one word, named after it: very.wav.")
    read = {composed(path.stem).lower(): read_clip(path) for path in paths}
    clips = {word: resample_poly(audio, RATE, rate) for word, (audio, rate) in read.items()}
    return clips.__getitem__, list(clips)


def _summarised(trials: pd.DataFrame, words: pd.DataFrame) -> Result:
    good = trials[trials.error == ""]
    long = good["true"] >= 4
    by_kind = (
        good.assign(
            exact=good["count"] == good["true"],
            exact_by_transcript=good.count_a == good["true"],
            ratio=(good["count"] / good["true"]).where(long),
            ratio_by_transcript=(good.count_a / good["true"]).where(long),
        )
        .groupby("kind", as_index=False, sort=False)
        .agg(
            trials=("exact", "size"),
            exact=("exact", "mean"),
            exact_by_transcript=("exact_by_transcript", "mean"),
            median_ratio=("ratio", "median"),
            median_ratio_by_transcript=("ratio_by_transcript", "median"),
        )
    )
    vocabulary = words.groupby("word", as_index=False).agg(
        trials=("heard", "size"), heard=("heard", "mean"), in_transcript=("in_transcript", "mean")
    )
    vocabulary["measurable"] = vocabulary.heard >= _MIN_SHARE_HEARD
    missed = vocabulary.word[~vocabulary.measurable].tolist()
    exact = int((good["count"] == good["true"]).sum())
    summary = {
        "counting": {
            "failed_trials": len(trials) - len(good),
            "verdict": f"{exact} of {len(good)} counted exactly; {len(trials) - len(good)} trials failed",
        },
        "vocabulary": {
            "unmeasurable": missed,
            "verdict": f"never heard: {', '.join(missed)}"
            if missed
            else f"all {len(vocabulary)} words are heard",
        },
    }
    return Result({"counting": by_kind, "trials": trials, "vocabulary": vocabulary}, summary)


def audit(
    judge: str = DEFAULT_JUDGE,
    voices: Sequence[str] = VOICES,
    clips: str | Path | None = None,
    sets: Sequence[str] | None = None,
    stimuli: str | Path | None = None,
    counts: Sequence[int] = COUNTS,
    device: str | None = None,
) -> Result:
    """Audit a judge on the items' words as Piper `voices` say them, or on one-word `clips`."""
    from mechinterp.backbones.piper_voice import PiperVoice
    from mechinterp.judge.loading import load_judge

    if not counts or not all(1 <= n <= 256 for n in counts):
        raise UserError(f"counts must be from 1 to 256, not {list(counts)}.")
    if clips is None:
        items = [item for item in selection.items(sets, stimuli) if item.expected]
        speakers = {name: PiperVoice(name).say for name in voices}
        words = sorted({word for item in items for word in item.counted_words})
        targets = sorted({item.target for item in items if item.family == REPEATED}) or words[:6]
    else:
        say, words = _clip_voice(Path(clips))
        items, speakers, targets = [], {str(clips): say}, words  # type: ignore[dict-item]
    recogniser = load_judge(judge, device)
    recogniser.check(_bare_item(words))
    trials, heard, labels = [], [], distinct_labels(speakers)
    for name, say in speakers.items():
        rows = concatenation_audit(recogniser, list(_trials(say, items, targets)), counts)
        trials += [{"voice": labels[name]} | row for row in rows]
        heard += vocabulary_audit(recogniser, say, words)
    return _summarised(pd.DataFrame(trials), pd.DataFrame(heard))


@figure
def judge_audit(trials: pd.DataFrame, ax: Axes) -> None:
    """From an audit's `trials`."""
    for number, (column, name) in enumerate(
        {"count": "the judge's count", "count_a": "matches in its transcript"}.items()
    ):
        ratios = (trials[column] / trials["true"]).groupby(trials["true"])
        style = other_style(number)
        ax.plot(ratios.mean(), label=name, **style)
        low, high = ratios.quantile(0.1), ratios.quantile(0.9)
        ax.fill_between(low.index, low, high, color=style["color"], alpha=0.15, linewidth=0)
    ax.axhline(1, **GUIDE)
    log_ticks(ax, trials["true"], "Copies in the audio")
    ax.set(ylabel="Counted ÷ true", ylim=(-0.03, max(1.1, ax.get_ylim()[1])))


SECTIONS = (
    Section(
        "counting",
        "Known copies",
        "Joined copies are easier to count than a model's own repeats.",
        ("counting",),
        (Plot(judge_audit, "trials", "The mean over trials; the band holds the middle 80%."),),
    ),
    Section(
        "vocabulary",
        "Vocabulary",
        "A word heard in these voices may still be missed in another.",
        ("vocabulary",),
    ),
)
