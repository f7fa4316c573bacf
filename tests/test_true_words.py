"""`true_words`, on takes built from known words."""

import numpy as np
import pytest

import mechinterp as mi
from mechinterp.backbones.demo.codec import CODES, SILENCE


@pytest.fixture(scope="module", params=["demo", "demo-letters"])
def model(request):
    return mi.load(request.param)


def take_of(model, words, damaged_share=0.0):
    """Any rendition of each word, at random pauses. A damaged one has a code lost, changed or added."""
    rng, codes = np.random.default_rng(0), []
    for word in words:
        renditions = model.lexicon.renditions[word]
        sound = list(renditions[rng.integers(len(renditions))])
        if rng.random() < damaged_share:
            at, stray = rng.integers(len(sound)), rng.integers(CODES)
            sound[at : at + 1] = ([], [stray], [sound[at], stray])[rng.integers(3)]
        codes += sound + [SILENCE] * rng.choice([0, 0, 1, 6])
    return mi.Take("known", "very", codes)


@pytest.mark.parametrize("damaged_share", [0, 0.3, 1])
def test_every_word_and_every_copy_is_read(model, damaged_share):
    for words in list(model.lexicon.renditions), ["the", *["very"] * 128, "big"], ["no"] * 128:
        assert mi.true_words(model, take_of(model, words, damaged_share)) == words


def test_noise_and_scraps_are_not_words(model):
    dog, slowly = (model.lexicon.renditions[word][0] for word in ("dog", "slowly"))
    noise = np.random.default_rng(0).integers(CODES, size=40).tolist()
    for codes, words in [
        ([], []),
        ([*dog, *noise, *[dog[2]] * 40, CODES + 5, *dog], ["dog", "dog"]),
        (dog + slowly[:2], ["dog"]),
        (dog + slowly[:-2], ["dog", "slowly"]),
    ]:
        assert mi.true_words(model, mi.Take("known", "very", codes)) == words


def test_other_models_and_other_things_are_refused(demo):
    take = take_of(demo, ["dog"])
    for model, given, message in [
        ("demo", take, "needs a bundled model"),
        (demo, [take], "one Take.*not a list"),
        (demo, mi.Take("other", "very", [60_000]), "not one of demo"),
        (demo, mi.Take("other", "very", [[1, 2]]), "not one of demo"),
    ]:
        with pytest.raises(mi.UserError, match=message):
            mi.true_words(model, given)
