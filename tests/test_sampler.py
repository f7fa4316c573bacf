import numpy as np
import pytest
import torch
import transformers as tf
from scipy import stats

import mechinterp as mi
from mechinterp.engine.noise import gumbel
from mechinterp.engine.sampler import Sampler, candidates
from mechinterp.sampling import noise_key


def upstream(logits, sampling, history=None):
    steps = [tf.TemperatureLogitsWarper(sampling.temperature)]
    if sampling.repetition_penalty != 1:
        steps.insert(0, tf.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty))
    if sampling.top_k:
        steps.append(tf.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        steps.append(tf.TopPLogitsWarper(sampling.top_p))
    if sampling.min_p:
        steps.append(tf.MinPLogitsWarper(sampling.min_p))
    return tf.LogitsProcessorList(steps)(history, logits.clone())


def sampler(sampling, rows, penalised=None):
    keys = [noise_key("text", seed) for seed in range(rows)]
    made = Sampler(sampling, torch.device("cpu"))
    made.add(keys, [mi.Prompt(torch.zeros(1, 1), [], [], ids) for ids in penalised or [()] * rows])
    return made


TRUNCATING = [
    mi.Sampling(temperature=0.8, top_k=50),
    mi.Sampling(top_p=0.9),
    mi.Sampling(temperature=1.5, top_p=0.99),
    mi.Sampling(temperature=0.75, top_k=50, top_p=0.85, repetition_penalty=5),
    mi.Sampling(min_p=0.02, repetition_penalty=1.05),
    mi.Sampling(top_k=5000),
]


@pytest.mark.parametrize("sampling", TRUNCATING)
def test_kept_tokens_and_their_logits_equal_upstreams(sampling):
    torch.manual_seed(0)
    logits, history = 2 * torch.randn(6, 2000), torch.randint(2000, (6, 400))
    values, ids = candidates(sampler(sampling, 6, history.tolist()).penalise(logits), sampling)
    ours = torch.full_like(logits, -torch.inf).scatter(1, ids, values)
    torch.testing.assert_close(ours, upstream(logits, sampling, history))


def test_ties_with_the_kth_token_stay():
    logits = torch.tensor([[2.0] + [1.0] * 40 + [0.0] * 200])
    assert candidates(logits, mi.Sampling(top_k=2))[0].isfinite().sum() == 41


@pytest.mark.parametrize("sampling", [mi.Sampling(temperature=1.3), *TRUNCATING[:2]])
def test_draws_follow_the_distribution(sampling):
    logits, rows = torch.randn(1, 600, generator=torch.Generator().manual_seed(1)), 40_000
    counts = np.bincount(sampler(sampling, rows).first(logits.expand(rows, -1)), minlength=600)
    expected = rows * upstream(logits, sampling).double().softmax(1)[0].numpy()
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_noise_is_gumbel_and_independent_across_steps_streams_and_seeds():
    keys, tokens = torch.tensor([noise_key("a", 0), noise_key("a", 1)]), torch.arange(20_000)[None]
    noise = torch.cat([gumbel(keys, step, stream, tokens) for step, stream in [(0, 0), (1, 0), (0, 1)]])
    assert stats.kstest(noise.ravel(), "gumbel_r").pvalue > 0.001
    assert np.abs(np.corrcoef(noise) - np.eye(6)).max() < 0.03


def test_repetition_aware_sampling_redraws_only_recent_tokens_from_the_full_distribution():
    rows, logits = 4000, torch.tensor([[1.0, 0.0, 0.0]])
    drawing = sampler(mi.Sampling(temperature=0, repetition_aware=0.1), rows)
    assert not drawing.first(logits.expand(rows, -1)).any()
    assert not drawing.redraws.any()
    drawing.remember(torch.zeros(rows, dtype=torch.long))
    second = drawing.first(logits.expand(rows, -1))
    assert drawing.redraws.all()
    np.testing.assert_allclose(np.bincount(second) / rows, logits.softmax(1)[0], atol=0.03)


def test_an_unreachable_threshold_changes_nothing(llama):
    plain, unreachable, firing = (
        mi.generate(llama, "abc", max_frames=60, temperature=0.5, repetition_aware=x)[0]
        for x in (None, 2.0, 0.1)
    )
    assert np.array_equal(plain.frames, unreachable.frames)
    assert unreachable.redraws == 0 < firing.redraws


def test_nan_logits_are_an_error_not_a_token(llama):
    with pytest.raises(mi.UserError, match="NaN"):
        mi.generate(llama, "abc", edits=[mi.Edit(0, range(2, 3), lambda states, _: states * torch.nan)])
