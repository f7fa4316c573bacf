import numpy as np
import pytest
import torch

import mechinterp as mi
from tests.test_backbones import Streaming

TAKE = mi.Take("t", "very big", np.random.default_rng(0).integers(250, size=12))
WINDOW = range(3, 9)
PLACES = [
    "hook_in",
    "hook_resid_pre",
    "attn.hook_z",
    "hook_attn_out",
    "hook_mlp_out",
    "hook_out",
    "hook_resid_post",
]


def rows(tensor):
    """The positions that predict the take's frames."""
    return tensor[0, -len(TAKE.frames) - 1 : -1]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "llasa", "demo"])
def test_the_bridge_has_our_logits_and_our_hook_points(checkpoints, family):
    model, names = mi.load(checkpoints[family], device="cpu"), [f"blocks.1.{place}" for place in PLACES]
    before = mi.logits(model, TAKE)
    logits, cache = mi.to_transformer_lens(model).run_with_cache(mi.embeddings(model, TAKE))
    torch.testing.assert_close(rows(logits), before, atol=1e-4, rtol=1e-4)
    for name, ours in mi.activations(model, TAKE, names).items():
        torch.testing.assert_close(ours, rows(cache[name]), atol=1e-4, rtol=1e-4)
    assert torch.equal(mi.logits(model, TAKE), before)


def test_a_bare_stack_with_its_own_head_becomes_a_bridge_too():
    model = Streaming("", "cpu", torch.float32)
    model.name = "streaming"
    (take,) = mi.generate(model, "abc", max_frames=12)
    theirs = mi.to_transformer_lens(model)(mi.embeddings(model, take))
    torch.testing.assert_close(rows(theirs), mi.logits(model, take), atol=1e-4, rtol=1e-4)


def test_stored_states_as_an_activation_cache(llama, tmp_path):
    bridge = mi.to_transformer_lens(llama)
    _, theirs = bridge.run_with_cache(mi.embeddings(llama, TAKE))
    mi.record(llama, TAKE, tmp_path / "s.h5", ["blocks.2.hook_resid_post", 0], ["blocks.1.attn.hook_pattern"])
    with mi.open_states(tmp_path / "s.h5") as states:
        ours = mi.activation_cache(states["t"], bridge)
    torch.testing.assert_close(ours["resid_post", 2][0], rows(theirs["resid_post", 2]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        ours["pattern", 1][0], theirs["pattern", 1][0, :, -13:-1, :8], atol=1e-4, rtol=1e-4
    )


@pytest.fixture(scope="module")
def donor_and_direction():
    donor, direction = (
        3 * torch.randn(12, 32, generator=torch.Generator().manual_seed(0)),
        torch.linspace(-1, 2, 32),
    )
    return donor, direction / direction.norm()


def nnsight_patch(donor, v):
    def intervention(stack, sites):
        hidden = stack.layers[1].output
        chosen = (sites.frames >= WINDOW.start) & (sites.frames < WINDOW.stop)
        hidden[chosen] += (donor[sites.frames[chosen]] @ v - hidden[chosen] @ v)[:, None] * v

    return intervention


def test_the_same_rank_one_patch_in_transformer_lens_and_nnsight_gives_our_logits(llama, donor_and_direction):
    donor, v = donor_and_direction
    ours = mi.logits(llama, TAKE, [mi.patch(1, WINDOW, donor, 5 * v)])
    assert not torch.allclose(ours, mi.logits(llama, TAKE), atol=0.05)

    def lens_patch(hidden, hook):
        window = rows(hidden)[WINDOW.start : WINDOW.stop]
        window += (donor[WINDOW] @ v - window @ v)[:, None] * v

    with torch.no_grad():
        hooks = [("blocks.1.hook_out", lens_patch)]
        lens = mi.to_transformer_lens(llama).run_with_hooks(mi.embeddings(llama, TAKE), fwd_hooks=hooks)
    torch.testing.assert_close(rows(lens), ours, atol=1e-4, rtol=1e-4)
    traced = mi.logits(llama, TAKE, [mi.nnsight_edit(llama, WINDOW, nnsight_patch(donor, v))])
    torch.testing.assert_close(traced, ours, atol=1e-4, rtol=1e-4)


def test_nnsight_runs_during_synthesis(llama, donor_and_direction):
    edits = [
        [],
        [mi.patch(1, WINDOW, *donor_and_direction)],
        [mi.nnsight_edit(llama, WINDOW, nnsight_patch(*donor_and_direction))],
    ]
    plain, ours, traced = (
        [take.frames.tolist() for take in mi.generate(llama, ["a", "very big"], max_frames=[20, 5], edits=e)]
        for e in edits
    )
    assert plain != ours == traced
    with pytest.raises(mi.UserError, match="runs alone"):
        mi.generate(llama, "a", edits=edits[1] + edits[2])


def test_a_knock_out_equals_zeroing_that_head_in_transformer_lens(llama):
    def zero(z, hook):
        rows(z)[WINDOW.start : WINDOW.stop, 2] = 0

    with torch.no_grad():
        hooks = [("blocks.1.attn.hook_z", zero)]
        theirs = mi.to_transformer_lens(llama).run_with_hooks(mi.embeddings(llama, TAKE), fwd_hooks=hooks)
    torch.testing.assert_close(
        mi.logits(llama, TAKE, [mi.knock_out(1, WINDOW, 2)]), rows(theirs), atol=1e-4, rtol=1e-4
    )


def test_full_and_subspace_patches_write_what_they_say(llama, donor_and_direction):
    donor, name, directions = donor_and_direction[0], "blocks.1.hook_out", np.eye(32)[:2] + np.eye(32)[1:3]
    plain, full, part = (
        mi.activations(llama, TAKE, [name], edits)[name][WINDOW]
        for edits in ([], [mi.patch(name, WINDOW, donor)], [mi.patch(1, WINDOW, donor, directions)])
    )
    torch.testing.assert_close(full, donor[WINDOW], atol=1e-5, rtol=0)
    np.testing.assert_allclose(part.numpy() @ directions.T, donor[WINDOW].numpy() @ directions.T, atol=1e-5)
    torch.testing.assert_close(part[:, 3:], plain[:, 3:])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mi.patch(1, WINDOW, np.ones((12, 32)), np.ones(31)), "direction has width 31"),
        (lambda: mi.patch(1, WINDOW, np.ones((5, 32))), "donor has 5 frames"),
        (lambda: mi.patch(1, WINDOW, np.ones((12, 32)), np.zeros(32)), "non-zero"),
        (lambda: mi.steer("blocks.1.hook_resid_pots", WINDOW, np.ones(32)), "Did you mean 'hook_resid_post'"),
        (lambda: mi.knock_out(1, WINDOW, [4]), "from 0 to 3"),
    ],
)
def test_bad_edits_are_named(llama, make, message):
    with pytest.raises(mi.UserError, match=message):
        mi.logits(llama, TAKE, [make()])


def test_a_teacher_forced_donor_lines_up_with_the_decode_loop(llama):
    (take,) = mi.generate(llama, "abc", max_frames=14)
    own = mi.activations(llama, take, ["blocks.1.hook_out"])["blocks.1.hook_out"]
    aligned, shifted = (
        mi.generate(llama, "abc", max_frames=14, edits=[mi.patch(1, WINDOW, x)])[0] for x in (own, own[1:])
    )
    assert aligned.frames.tolist() == take.frames.tolist() != shifted.frames.tolist()
