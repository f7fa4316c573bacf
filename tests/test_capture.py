import copy

import h5py
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import mechinterp as mi
from mechinterp.engine.teacher import teacher_force
from tests.conftest import DEVICES, SMOLLM


def random_take(length, name="t", text="very very big"):
    return mi.Take(name, text, np.random.default_rng(length).integers(250, size=length))


def recorded(model, takes, path, **options):
    every = range(len(model.blocks))
    mi.record(model, takes, path, **{"attention_layers": every} | options)
    with mi.open_states(path) as states:
        return {key: (value.hidden, value.attention) for key, value in states.items()}


def layout(model, take):
    """Token ids, the rows that predict frames, and the text columns."""
    prompt = model.prompt(take.text)
    ids = torch.tensor([[*prompt.penalised, *take.frames]], device=model.device)
    return ids, slice(len(prompt) - 1, -1), list(prompt.text_positions)


def assert_agrees(ours, theirs):
    """To 1e-4 of each layer's largest value, since some models' states reach tens of thousands."""
    theirs = torch.stack(list(theirs)).detach().cpu().numpy()
    assert ours.shape == theirs.shape
    for mine, other in zip(ours, theirs, strict=True):
        assert np.abs(mine - other).max() <= 1e-4 * max(1, np.abs(other).max())


def check_against_eager(model, tmp_path):
    take = random_take(40)
    hidden, attention = recorded(model, [take, random_take(9, "other", "no")], tmp_path / "s.h5")["t"]
    eager = copy.deepcopy(model)
    eager.lm.set_attn_implementation("eager")
    ids, rows, columns = layout(model, take)
    blocks = []
    for block in eager.blocks:
        block.register_forward_hook(lambda _, __, output: blocks.append(output[0, rows]))
    output = eager.lm(ids, output_attentions=True)
    assert_agrees(hidden, blocks)
    assert_agrees(attention, (weights[0, :, rows][..., columns] for weights in output.attentions))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "granite", "gpt2", "llasa", "demo"])
def test_states_and_attention_equal_eager_transformers(checkpoints, family, device, tmp_path):
    check_against_eager(mi.load(checkpoints[family], device=device, dtype="float32"), tmp_path)


@pytest.mark.parametrize("name", ["smollm", "gpt2"])
def test_real_weights_equal_eager_transformers(request, name, tmp_path):
    check_against_eager(request.getfixturevalue(name), tmp_path)


def test_transformer_lens_and_nnsight_agree(smollm, tmp_path):
    from nnsight import NNsight
    from transformer_lens.model_bridge import TransformerBridge

    take = random_take(30)
    hidden, attention = recorded(smollm, [take], tmp_path / "s.h5")["t"]
    ids, rows, columns = layout(smollm, take)
    layers = range(len(smollm.blocks))

    _, cache = TransformerBridge.boot_transformers(SMOLLM, device="cpu").run_with_cache(ids)
    assert_agrees(hidden, (cache[f"blocks.{i}.hook_out"][0, rows] for i in layers))
    assert_agrees(
        attention, (cache[f"blocks.{i}.attn.hook_pattern"][0, :, rows][..., columns] for i in layers)
    )

    wrapped = NNsight(
        AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, attn_implementation="eager")
    )
    outputs, patterns = [], []
    with wrapped.trace(ids):
        for block in wrapped.model.layers:
            patterns.append(block.self_attn.output[1][0, :, rows][..., columns])
            outputs.append(block.output[0, rows])
    assert_agrees(hidden, outputs)
    assert_agrees(attention, patterns)


def test_states_are_the_same_alone_and_in_a_mixed_batch(llama, tmp_path):
    takes = [random_take(n, f"t{n}", "x" * (40 - n)) for n in (0, 1, 5, 33)]
    together = recorded(llama, takes, tmp_path / "all.h5")
    for take in takes:
        alone = recorded(llama, [take], tmp_path / "one.h5")[take.id]
        assert alone[0].shape == (3, len(take.frames), 32)
        for ours, theirs in zip(alone, together[take.id], strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_the_last_layer_is_before_the_norm_and_row_t_predicts_frame_t(llama, tmp_path):
    (take,) = mi.generate(llama, "abc", max_frames=20)
    last = torch.from_numpy(recorded(llama, [take], tmp_path / "s.h5")[take.id][0][-1])
    assert not torch.allclose(last, llama.stack.norm(last), atol=0.1)
    assert llama.head(llama.stack.norm(last)).argmax(1).tolist() == take.frames.tolist()


def test_capturing_attention_leaves_the_output_and_the_model_unchanged(llama):
    (plain,) = teacher_force(llama, [random_take(30)], final=True)
    (tapped,) = teacher_force(llama, [random_take(30)], attention_layers=[0, 1, 2], final=True)
    torch.testing.assert_close(plain.final, tapped.final)
    assert llama.stack.config._attn_implementation == "sdpa"


def test_no_frame_by_frame_matrix_is_built_and_unwanted_blocks_never_run(llama):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **(kwargs or {}))
            for x in output if isinstance(output, tuple) else [output]:
                self.elements = max(self.elements, x.numel() if torch.is_tensor(x) else 0)
            return output

    with Largest() as largest, pytest.MonkeyPatch.context() as patch:
        patch.setattr(llama.blocks[2].self_attn, "head_dim", None)  # that block must not run
        list(teacher_force(llama, [random_take(1500)], [1], [0, 1]))
    assert 1500 * 32 <= largest.elements < 1500**2 / 10


@pytest.mark.parametrize("family", ["bloom", "gemma2"])
def test_attention_that_cannot_be_tapped_is_refused_and_states_still_work(checkpoints, family, tmp_path):
    model = mi.load(checkpoints[family])
    with pytest.raises(mi.UserError, match="attention cannot be captured"):
        mi.record(model, random_take(5), tmp_path / "s.h5", attention_layers=[0])
    assert list(tmp_path.iterdir()) == []
    assert recorded(model, [random_take(5)], tmp_path / "s.h5", attention_layers=[])["t"][0].shape == (
        3,
        5,
        32,
    )


def test_bfloat16_round_trips_exactly_past_the_float16_range(checkpoints, tmp_path):
    model, take = mi.load(checkpoints["llama"], dtype="bfloat16"), random_take(20)
    edits = [mi.Edit(1, range(20), lambda states, sites: states * 1e6)]
    (capture,) = teacher_force(model, [take], [0, 1, 2], edits=edits)
    expected = capture.hidden.float().cpu().numpy()
    assert np.abs(expected).max() > 65_504
    mi.record(model, take, tmp_path / "s.h5", edits=edits)
    with mi.open_states(tmp_path / "s.h5") as states, h5py.File(tmp_path / "s.h5", locking=False) as plain:
        assert np.array_equal(states["t"].hidden, expected)
        assert np.array_equal(states["t"].hidden_at(1), expected[1])
        assert np.array_equal(plain["t/hidden"][()], expected)
        assert plain["t/hidden"].id.get_storage_size() == 2 * expected.size
        assert [axis.label for axis in plain["t/hidden"].dims] == ["layer", "frame", "width"]


def test_any_id_and_any_layer_order_come_back(llama, tmp_path):
    ids = ["a/b", ".", "..", "%2F", "très grand"]
    mi.record(llama, [random_take(4, name) for name in ids], tmp_path / "s.h5", layers=[-1, 0])
    with mi.open_states(tmp_path / "s.h5") as states:
        assert sorted(states) == sorted(ids)
        assert states["a/b"].layers == [2, 0]
        assert np.array_equal(states["."].hidden[1], states["."].hidden_at(0))
        with pytest.raises(KeyError, match="Did you mean 'a/b'"):
            states["a/bb"]


@pytest.mark.parametrize(
    ("takes", "options", "message"),
    [
        ([random_take(3)], {"layers": [3]}, "Layer 3 is out of range"),
        ([random_take(3), random_take(4)], {}, "distinct"),
        ([mi.Take("t", "x", [5, 300])], {}, "outside 0 to 299"),
        ([mi.Take("t", "x", [[1, 2, 3]])], {}, r"shape \(1, 3\)"),
    ],
)
def test_a_failed_recording_leaves_the_old_file(llama, tmp_path, takes, options, message):
    before = mi.record(llama, random_take(2), tmp_path / "s.h5").read_bytes()
    with pytest.raises(mi.UserError, match=message):
        mi.record(llama, takes, tmp_path / "s.h5", **options)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_other_files_are_neither_overwritten_nor_misread(llama, tmp_path):
    with h5py.File(path := tmp_path / "theirs.h5", "w") as file:
        file["precious"] = [1]
    with pytest.raises(mi.UserError, match="Will not overwrite"):
        mi.record(llama, random_take(2), path)
    with h5py.File(path := mi.record(llama, random_take(2), tmp_path / "new.h5"), "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(mi.UserError, match="Upgrade mechinterp"):
        mi.open_states(path)
