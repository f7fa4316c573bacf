"""Which takes an estimate rests on, and what counts as exact for it."""

from collections import Counter
from collections.abc import Collection

import pandas as pd

from mechinterp.judge.normalise import paper_words_of, words_of
from mechinterp.judge.scoring import with_counts_of
from mechinterp.method import Method
from mechinterp.stimuli import CONTROL, REPEATED, set_called

MIN_K = 6  # gaps are measured from here up
ARMS = {"repeated": REPEATED, "control": CONTROL}
_MIN_REQUESTS, _MIN_SHARE_HEARD = 10, 0.05
EXCLUSIONS = ("degenerate", "unmeasurable", "hit_cap")  # after conditions, in the paper's order


def unheard_words(takes: pd.DataFrame) -> dict[str, tuple[int, int]]:
    """The paper's vocabulary audit: units almost never in a transcript, as (heard, requested)."""
    requested: Counter[str] = Counter()
    heard: Counter[str] = Counter()
    audited = takes[(takes.condition == "") & ~takes.degenerate & (takes.family != "twisters")]
    for units, transcript in zip(audited.units, audited.transcript, strict=True):
        written = {*paper_words_of(transcript), *words_of(transcript)}
        requested.update(units.split())
        # Scripts without spaces hold their units inside longer runs of letters.
        heard.update(u for u in units.split() if u in written or (not u.isascii() and u in transcript))
    return {
        word: (heard[word], n)
        for word, n in requested.items()
        if n >= _MIN_REQUESTS and heard[word] / n < _MIN_SHARE_HEARD
    }


def on_templates_with(takes: pd.DataFrame, words: Collection[str]) -> pd.Series:
    """True in both arms of every template in which some item of the same set counts one of `words`."""
    affected = takes.units.map(lambda units: any(unit in words for unit in units.split()))
    return affected.astype(bool).groupby([takes["set"], takes.template]).transform("any")


def flagged(takes: pd.DataFrame, deaf_to: Collection[str] = ()) -> pd.DataFrame:
    """Add `unmeasurable` (by the paper's audit) and `unscorable` (by our default).

    `deaf_to` holds the words that the judge missed in audio known to contain them. Our default
    trusts only that, since a word missing from a model's own takes may be the model's fault.
    """
    return takes.assign(
        unmeasurable=on_templates_with(takes, unheard_words(takes)),
        # Items that expect no copies pass on almost any speech.
        unscorable=on_templates_with(takes, deaf_to) | (takes.expected == 0),
    )


def counted(takes: pd.DataFrame, method: Method, keep: Collection[str] | None = None) -> pd.DataFrame:
    """The flagged takes that `method` keeps, with its own `count` and `exact`. `keep` lifts exclusions."""
    takes = with_counts_of(takes, method)
    if not method.audits_own_takes:
        takes = takes[~takes.unscorable]
    for exclusion in exclusions_of(method) if keep is None else set(EXCLUSIONS) - set(keep):
        takes = takes[~takes[exclusion]]
    return takes


def exclusions_of(method: Method) -> set[str]:
    failures = {"degenerate", "hit_cap"} if method.excludes_failures else set()
    return failures | ({"unmeasurable"} if method.audits_own_takes else set())


def baseline(takes: pd.DataFrame) -> pd.DataFrame:
    """Without conditions, which never pool with anything."""
    return takes[takes.condition.isna() | (takes.condition == "")]  # a stored table reads "" as missing


def main_sets(takes: pd.DataFrame) -> list[str]:
    """Those whose word arms have a gap of their own, with core first."""
    present = sorted(takes["set"].unique(), key=lambda name: (name != "core", name))
    return [name for name in present if set_called(name).main] or ["core"]


def main_set(takes: pd.DataFrame) -> str:
    return main_sets(takes)[0]


def word_arms(takes: pd.DataFrame, min_k: int = MIN_K, set_name: str | None = None) -> pd.DataFrame:
    in_set = takes["set"] == (set_name or main_set(takes))
    return takes[in_set & takes.family.isin([REPEATED, CONTROL]) & (takes.k >= min_k)]


def never_cycled_arms(takes: pd.DataFrame, min_k: int = MIN_K) -> pd.DataFrame:
    """Never-cycled controls, with the core repeated takes of the same checkpoints and counts."""
    controls = word_arms(takes, min_k, "never-cycled")
    repeated = takes[(takes["set"] == "core") & (takes.family == REPEATED)]
    cells = controls[["model", "k"]].drop_duplicates()
    return pd.concat([repeated.merge(cells), controls], ignore_index=True)


def unpaired_items(takes: pd.DataFrame) -> list[str]:
    """Word items whose twin is absent from their checkpoint's takes. They can tilt the gap."""
    rows = word_arms(takes)
    alone = rows.groupby(["model", "template", "k"]).family.transform("nunique") < 2
    return sorted(set(rows.item_id[alone]))
