"""A method is a frozen set of choices. Each is true where the paper's procedure departs from our default.

The manual sets the two side by side, with the reasons.
"""

from dataclasses import dataclass, fields

from mechinterp.errors import unknown


@dataclass(frozen=True)
class Method:
    name: str = "default"

    # Judging and scoring
    counts_transcript: bool = False  # of 25 s chunks, and not the sound
    hears_silence: bool = False  # pauses and level reach the recogniser and the measure of noise
    floor_on_level: bool = False  # a quiet clip is empty
    ordered_scan: bool = False  # `count` is Count A, which allows further units
    labels_read_duration: bool = False
    count_b_in_sentences: bool = False
    excludes_failures: bool = False  # silent, noisy and out-of-budget takes are dropped, not failed
    audits_own_takes: bool = False  # a word missing from the model's transcripts drops its template

    # Estimates
    bootstraps: bool = False  # over clusters, where we use t intervals
    medians: bool = False  # and sign or rank tests, where we use means
    k_star_skips_failures: bool = False
    edge_horizon: bool = False  # a horizon at the edge of the search is reported
    bare_ratios: bool = False  # a ratio over a deficit that may be zero is reported

    # Synthesis and capture
    fixed_budget: bool = False  # in frames, whatever the text
    pooled_oracle: bool = False  # an oracle duration is the median over templates
    first_seed_states: bool = False  # and of every such take, failed or not
    final_norm: bool = False  # the last block is read after it
    four_attention_layers: bool = False

    # Inside the model
    whole_take_rank: bool = False
    own_windows: bool = False  # for q: each take's own length, where we share one in a pair
    outer_anchors: bool = False
    power_iteration: bool = False
    layer_chosen_on_test: bool = False
    pooled_flatness: bool = False  # over all frames and heads, against the mean signed error of all seeds

    # Patching
    fixed_site: bool = False  # whatever `explain` found; and no ceiling, unless a site is set
    late_direction: bool = False  # fitted at the end of takes, on every template
    sentence_donors: bool = False  # as the unrelated ones
    pooled_transfer: bool = False  # controls and repeats together
    any_donor_disrupts: bool = False
    pooled_sides: bool = False  # higher-k and lower-k donors together
    carrier_by_errors: bool = False
    null_without_control: bool = False


DEFAULT = Method()
PAPER = Method("paper", **{field.name: True for field in fields(Method)[1:]})
METHODS = {method.name: method for method in (DEFAULT, PAPER)}


def method_of(name: str | Method) -> Method:
    if isinstance(name, Method):
        return name
    if name not in METHODS:
        raise unknown("method", str(name), METHODS)
    return METHODS[name]
