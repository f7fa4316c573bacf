"""Which layers and heads raise the stop logit at the end of a take? Through TransformerLens."""

import sys

import pandas as pd

import mechinterp as mi


def main(model="demo", text="The dog was very very very very big."):
    backbone = mi.load(model)
    (take,) = mi.generate(backbone, text)
    bridge = mi.to_transformer_lens(backbone)
    logits, cache = bridge.run_with_cache(mi.embeddings(backbone, take))

    # The last position decides to stop. With the final RMS norm's scale fixed, its logit is linear.
    stop = int(backbone.stop_ids[0])
    readout = bridge.ln_final.weight * bridge.W_U[:, stop] / cache["ln_final.hook_scale"][0, -1]
    parts = {"embedding": cache["resid_pre", 0][0, -1]}
    for layer in range(bridge.cfg.n_layers):
        for head, z in enumerate(cache[f"blocks.{layer}.attn.hook_z"][0, -1]):
            parts[f"layer {layer}, head {head}"] = z @ bridge.W_O[layer, head]
        parts[f"layer {layer}, MLP"] = cache["mlp_out", layer][0, -1]
    shares = pd.Series({name: float((part @ readout).detach()) for name, part in parts.items()})
    print(shares.sort_values(ascending=False).to_string())
    print(f"The parts sum to {shares.sum():.3f}, and the stop logit is {logits[0, -1, stop]:.3f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
