import numpy as np
import pytest
import torch
from scipy.integrate import quad

import mechinterp as mi
from mechinterp.accel import linear
from mechinterp.flow import dit
from mechinterp.flow.dit import DiT
from mechinterp.flow.layouts import PRESETS, layout_of
from mechinterp.flow.sampler import Utterance, both_branches, flow_times, sample
from mechinterp.flow.settings import Architecture, Training
from mechinterp.flow.training.objective import Batch, FlowLoss
from mechinterp.sampling import Euler
from tests import released
from tests.conftest import DEVICES

SYMBOLS, FEATURES = 9, 6


def network(layout="0,1,1,2", **changes):
    shape = {
        "width": 32,
        "heads": 2,
        "head_width": 8,
        "text_width": 12,
        "text_blocks": 2,
        "dropout": 0,
    } | changes
    made = DiT(Architecture(layout=layout, **shape), SYMBOLS, FEATURES)
    made.load_state_dict(released.weights_of(released.shapes_of(made)))  # a fresh one outputs zeros
    return made


def batch(frames=(20, 13, 7)):
    torch.manual_seed(0)
    text = torch.randint(1, SYMBOLS + 1, (len(frames), 6)) * (
        torch.arange(6) < torch.tensor(frames)[:, None] // 3
    )
    return Batch(torch.randn(len(frames), max(frames), FEATURES), torch.tensor(frames), text)


def utterances():
    torch.manual_seed(0)
    sizes = [(5, 4, 21), (9, 0, 17), (2, 3, 8)]
    return [
        Utterance(torch.randint(1, 10, (n,)), torch.randn(lead, FEATURES), lead, frames, n)
        for n, lead, frames in sizes
    ]


def test_layouts_prints_the_published_sizes_and_orders(cli):
    status, out, _ = cli("flow", "layouts")
    rows = {row[0]: row[1:] for row in map(str.split, out.splitlines()[1:])}
    assert status == 0
    assert [row[0] for row in rows.values()] == ["158.0", "83.6", "83.6", "58.8", "108.4", "108.4", "108.4"]
    assert {tuple(row[2:4]) for row in rows.values()} == {("18", "36")}
    assert " ".join(rows["middle"][4:]) == "0 1 2 3 4 5 6 7 8 3 4 5 6 7 8 9 10 11"
    assert " ".join(rows["prefix"][4:]) == "0 1 2 3 4 5 0 1 2 3 4 5 6 7 8 9 10 11"
    assert " ".join(rows["suffix"][4:]) == "0 1 2 3 4 5 6 7 8 9 10 11 6 7 8 9 10 11"
    assert rows["sequence-9x2"][4:8] == ["0", "0", "1", "1"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("midle", "Did you mean 'middle'"),
        ("0,2", "never block 1"),
        ([0, -1], "from 0 up"),
        ("", "1 to 512"),
        ([0.5], "from 0 up"),
        ("0,99999999999", "never block 1"),
    ],
)
def test_a_bad_layout_is_explained(given, message):
    with pytest.raises(mi.UserError, match=message):
        layout_of(given)
    assert layout_of("Cycle 9\N{MULTIPLICATION SIGN}2") == PRESETS["cycle-9x2"]
    assert layout_of("[0, 1, 0]") == (0, 1, 0)


@pytest.mark.parametrize("name", PRESETS)
def test_a_looped_model_equals_its_unrolled_copy_gradients_included(name):
    looped, unrolled = network(name).double(), network("baseline").double()
    shared = {key: value for key, value in looped.state_dict().items() if not key.startswith("blocks.")}
    unrolled.load_state_dict(shared, strict=False)
    for copy, block in zip(unrolled.blocks, PRESETS[name], strict=True):
        copy.load_state_dict(looped.blocks[block].state_dict())
    losses = []
    for model in (looped, unrolled):
        features, frames, text = batch()
        given = model.conditions(
            text, features.double(), torch.arange(20) < frames[:, None], torch.tensor([False, True, False])
        )
        losses.append(model(features.flip(0).double(), torch.tensor([0.1, 0.5, 0.9]), given).square().mean())
        losses[-1].backward()
    assert losses[0] == losses[1] > 0
    for number, block in enumerate(looped.blocks):
        visits = [unrolled.blocks[call] for call, used in enumerate(PRESETS[name]) if used == number]
        for key, weight in block.named_parameters():
            torch.testing.assert_close(weight.grad, sum(visit.get_parameter(key).grad for visit in visits))
    torch.testing.assert_close(looped.text.embedding.weight.grad, unrolled.text.embedding.weight.grad)


@torch.no_grad()
def test_a_step_makes_36_block_calls_with_both_branches_in_one_batch():
    model, rows = network("cycle-6x3"), []
    for block in model.blocks:
        block.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    sample(model, utterances()[:1], Euler(steps=3))
    assert rows == [2] * 18 * 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("text", ["padded", "padded-unmasked", "stretched"])
@torch.no_grad()
def test_an_utterance_does_not_depend_on_its_batch(text, device):
    model = network(text=text).to(device)
    for together, each in zip(sample(model, utterances(), Euler(steps=3)), utterances(), strict=True):
        assert len(together) == each.frames - each.lead
        torch.testing.assert_close(together, sample(model, [each], Euler(steps=3))[0], atol=2e-3, rtol=1e-3)


@torch.no_grad()
def test_euler_steps_integrate_the_guided_velocity(monkeypatch):
    model, (each, *_) = network(), utterances()
    monkeypatch.setattr(
        model, "forward", lambda x, time, given: torch.stack([time.cos(), time])[..., None].expand_as(x)
    )
    for sway in (-1, 0):
        moved = sample(model, [each], Euler(steps=1000, guidance=2, sway=sway))[0] - each.noise()[each.lead :]
        np.testing.assert_allclose(moved, quad(lambda t: 3 * np.cos(t) - 2 * t, 0, 1)[0], atol=3e-3)
    np.testing.assert_allclose(flow_times(Euler(steps=4)), 1 - np.cos(np.pi / 8 * np.arange(5)), atol=1e-6)


@torch.no_grad()
def test_the_unconditional_branch_sees_neither_the_text_nor_the_prompt():
    model, (each, *_) = network(), utterances()
    other = each._replace(text=each.text % SYMBOLS + 1, prompt=-each.prompt)
    first, second = (both_branches(model, [x]).context for x in (each, other))
    assert (torch.equal(first[0], second[0]), torch.equal(first[1], second[1])) == (False, True)


def test_the_objective_masks_a_span_drops_conditions_and_is_zero_for_the_true_velocity(monkeypatch):
    model, data, seen = network(), batch((20, 10) * 1000), {}

    def conditions(text, known, valid, text_dropped):
        seen.update(known=(known != 0).any(-1) & valid, text_dropped=text_dropped)

    def true_velocity(noisy, time, given):
        # Wrong wherever the loss should not look: in the padding, and where the audio is given.
        ignored = seen["known"] | (torch.arange(20) >= data.frames[:, None])
        return (data.features - noisy) / (1 - time[:, None, None]) + 100 * ignored[..., None]

    monkeypatch.setattr(model, "conditions", conditions)
    monkeypatch.setattr(model, "forward", true_velocity)
    assert FlowLoss(model, Training())(data) < 1e-6
    shown = seen["known"].sum(1) / data.frames
    assert not shown[seen["text_dropped"]].any()
    assert seen["text_dropped"].float().mean() == pytest.approx(0.2, abs=0.03)
    assert 0.25 <= shown.max() <= 0.3
    # Audio is kept with probability 0.8 x 0.7, and the span then leaves a frame in 3 cases of 4.
    assert (shown > 0).float().mean() == pytest.approx(0.56 * 0.75, abs=0.04)


def test_attention_by_head_equals_the_fused_kernel(monkeypatch):
    monkeypatch.setattr(linear, "_HAS_AVX512", True)
    with torch.no_grad():
        expected = sample(network(), utterances(), Euler(steps=2))
        monkeypatch.setattr(dit, "_FRAMES_BY_HEAD", range(100))
        torch.testing.assert_close(
            sample(network(), utterances(), Euler(steps=2)), expected, atol=1e-4, rtol=1e-4
        )


def test_the_fast_linear_layers_give_torchs_own_gradients(monkeypatch):
    monkeypatch.setattr(linear, "_HAS_AVX512", True)
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 0)
    plain, fast = network(), network()
    FlowLoss(plain, Training())(batch()).backward()
    with linear.trained_linear(fast):
        FlowLoss(fast, Training())(batch()).backward()
    gradients = ([weight.grad for weight in made.parameters()] for made in (fast, plain))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
