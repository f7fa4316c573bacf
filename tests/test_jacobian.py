import copy

import numpy as np
import pytest
import torch

import mechinterp as mi
from mechinterp.accel import linear
from mechinterp.engine.jacobian import Jacobian, differentiable
from mechinterp.engine.spectrum import lanczos, power_iteration, solve
from mechinterp.experiments.jacobian.verdict import jacobian_result, period_of, plan_windows
from mechinterp.method import DEFAULT, PAPER
from tests import tiny
from tests.conftest import DEVICES
from tests.synthetic import WORD_ITEMS, table, take, unequal_lengths, within_nominal

TAKE = mi.Take("t", "very big", np.random.default_rng(0).integers(250, size=24))


def whole_sequence_map(model, anchor, lag, swapped=False):
    """The definition, on the whole sequence in float64 with eager attention."""
    reference = copy.deepcopy(model)
    reference.lm.double().cpu().set_attn_implementation("eager")
    prompt = model.prompt(TAKE.text).penalised
    ids, first = torch.tensor([[*prompt, *TAKE.frames[:-1]]]), len(prompt) - 1
    a, b = (
        slice(first + start, first + start + lag) for start in (anchor, anchor + lag)[:: -1 if swapped else 1]
    )

    def inputs(additions):
        seen = []

        def hook(_, arguments):
            seen.append(arguments[0][0])
            hidden = arguments[0].clone()
            hidden[0, a] += additions[len(seen) - 1]
            return (hidden, *arguments[1:])

        handles = [block.register_forward_pre_hook(hook) for block in reference.blocks]
        reference.stack(ids, use_cache=False)
        for handle in handles:
            handle.remove()
        return torch.stack(seen)

    zero = torch.zeros(len(model.blocks), lag, model.stack.config.hidden_size, dtype=torch.float64)
    scales = inputs(zero)[:, first:].square().mean((1, 2), keepdim=True).sqrt()
    return lambda x: inputs(scales * x)[:, b] / scales, zero


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_singular_values_match_a_dense_float64_jacobian(checkpoints, family, device, monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 0)  # so that the fast linear layers are covered too
    model = mi.load(checkpoints[family], device=device, dtype="float32")
    dense = torch.autograd.functional.jacobian(*whole_sequence_map(model, 9, 3), vectorize=True)
    for cut in (0, 1):
        part = dense[cut:, :, :, cut:].flatten(3).flatten(0, 2)
        ours = mi.map_singular_values(model, TAKE, anchor=9, lag=3, top=3, cut=cut)
        np.testing.assert_allclose(ours, torch.linalg.svdvals(part)[:3], rtol=1e-3)
        (papers,) = mi.map_singular_values(model, TAKE, anchor=9, lag=3, cut=cut, method="paper")
        assert 0.85 * ours[0] < papers <= 1.0001 * ours[0]
    assert mi.map_singular_values(model, TAKE, anchor=9, lag=3, cut=2) == [0]


def test_swapping_the_windows_gives_zero(llama):
    assert not torch.autograd.functional.jacobian(
        *whole_sequence_map(llama, 9, 2, swapped=True), vectorize=True
    ).any()


def test_finite_differences_match_the_products(llama):
    function, zero = whole_sequence_map(llama, 0, 12)
    v = torch.nn.functional.normalize(
        torch.randn(zero[:-1].numel(), generator=torch.Generator().manual_seed(0)), dim=0
    )
    with differentiable(llama):
        ours = Jacobian(llama, TAKE).linearise([0], 12).forward(0, v[None])[0].double()
    direction = torch.cat([v.view_as(zero[:-1]), zero[:1]])
    for step in (0.3, 1):
        theirs = ((function(step * direction) - function(-step * direction)) / (2 * step))[1:].ravel()
        assert torch.cosine_similarity(ours, theirs, dim=0) > 0.99
        assert float(ours.norm() / theirs.norm()) == pytest.approx(1, abs=0.05)


def test_both_solvers_recover_a_known_matrix():
    torch.manual_seed(0)
    matrix, start = torch.randn(60, 60) * torch.logspace(0, -2, 60), torch.randn(60)
    expected = torch.linalg.svdvals(matrix)
    spectrum, power = solve(
        [lanczos(start, 5, 1e-3), power_iteration(start)], lambda v: v @ matrix.T, lambda u: u @ matrix
    )
    assert spectrum.converged
    np.testing.assert_allclose(spectrum.values, expected[:5], rtol=1e-4)
    assert power.values[0] == pytest.approx(float(expected[0]), rel=0.05)
    flat = torch.linspace(0.5, 1, 20_000)
    assert not solve([lanczos(torch.randn(20_000), 3, 1e-7)], flat.mul, flat.mul)[0].converged


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_anchors_measured_together_give_what_each_gives_alone(checkpoints, family, device):
    model, anchors, tops = mi.load(checkpoints[family], device, "float32"), [0, 7, 18], [1, 3, 2]
    with differentiable(model):
        together = Jacobian(model, TAKE).linearise(anchors, 3).spectra(0, tops, tolerance=3e-3)
    for anchor, top, spectrum in zip(anchors, tops, together, strict=True):
        np.testing.assert_allclose(
            spectrum.values, mi.map_singular_values(model, TAKE, anchor, 3, top), rtol=1e-3
        )


def test_a_bfloat16_model_is_measured_in_float32_and_left_as_it_was(checkpoints):
    narrow = mi.load(checkpoints["llama"], device="cpu", dtype="bfloat16")
    before, wide = copy.deepcopy(narrow.lm.state_dict()), copy.deepcopy(narrow)
    wide.lm.float()
    with torch.no_grad():
        ours = mi.map_singular_values(narrow, TAKE, 5, 4)
    np.testing.assert_allclose(ours, mi.map_singular_values(wide, TAKE, 5, 4), rtol=1e-5)
    torch.testing.assert_close(narrow.lm.state_dict(), before, rtol=0, atol=0)


def test_there_is_no_limit_on_position_but_windows_must_fit(llama):
    long = mi.Take("t", "x", np.arange(2040) % 250)
    assert mi.map_singular_values(llama, long, anchor=2020, lag=10)[0] > 0
    with pytest.raises(mi.UserError, match="do not fit"):
        mi.map_singular_values(llama, long, anchor=2021, lag=10)


def takes_with_lengths(rng):
    return table([take(item) for item in WORD_ITEMS]).assign(frames=unequal_lengths(WORD_ITEMS, rng))


def test_the_plan_has_sixteen_cells_and_one_lag_for_each_pair():
    takes = takes_with_lengths(np.random.default_rng(0))
    ours, papers = plan_windows(takes, DEFAULT), plan_windows(takes, PAPER)
    assert (ours.groupby(["lag", "cut"]).ngroups, len(ours), ours.anchor.min() > 0) == (16, 36 * 16 * 3, True)
    assert ours.groupby(["template", "k", "lag"]).lag_frames.nunique().max() == 1
    assert papers.groupby(["template", "k", "lag"]).lag_frames.nunique().max() == 2
    assert (papers.groupby("take_id").anchor.min() == 0).all()
    assert (period_of(170, 16), period_of(120, 32)) == (11, 3)
    capped = takes.assign(hit_cap=takes.item_id == "wr_far_t3_k16")
    assert plan_windows(capped, DEFAULT).take_id.nunique() == 34


def test_windows_can_follow_the_words_heard():
    takes = takes_with_lengths(np.random.default_rng(0))
    copies = (
        takes[["take_id"]]
        .assign(first_frame=[list(range(11, 11 + 3 * k, 3)) for k in takes.k])
        .explode("first_frame")
    )
    plan = plan_windows(takes, DEFAULT, copies.astype({"first_frame": int}), headline_only=True)
    assert set(plan.lag_frames) == {3}
    assert set((plan.anchor - 11) % 3) == {0}


@pytest.mark.parametrize("method", [DEFAULT, PAPER])
@pytest.mark.parametrize(
    ("repeated", "control", "verdict"),
    [
        (0.5, 0.9, "contraction supported"),
        (30, 60, "contraction rejected"),
        (0.5, 0.3, "contraction rejected"),
        (1, 3, "inconclusive"),
    ],
)
def test_the_verdict(repeated, control, verdict, method):
    rng = np.random.default_rng(0)
    plan = plan_windows(takes_with_lengths(rng), method, headline_only=True)
    q = np.where(plan.family == "word_rep", repeated, control) * rng.lognormal(0, 0.2, len(plan))
    assert jacobian_result(plan.assign(q=q, converged=True), method).summary["verdict"] == verdict


def test_q_that_only_grows_with_its_window_shows_no_difference_between_arms():
    rng, trials, alarms = np.random.default_rng(0), 60, 0
    for _ in range(trials):
        takes = takes_with_lengths(rng)
        plan = plan_windows(takes, DEFAULT, headline_only=True)
        by_template = rng.lognormal(0, 0.1, 12)[plan.groupby(["template", "family"]).ngroup()]
        q = 0.05 * plan.lag_frames * by_template * rng.lognormal(0, 0.1, len(plan))
        alarms += jacobian_result(plan.assign(q=q, converged=True)).summary["p_value"] < 0.05
    assert within_nominal(alarms, trials)
    papers = plan_windows(takes, PAPER, headline_only=True)
    assert (
        jacobian_result(papers.assign(q=0.05 * papers.lag_frames, converged=True), PAPER).summary["verdict"]
        == "contraction supported"
    )
