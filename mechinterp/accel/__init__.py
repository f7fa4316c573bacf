"""Fast paths. Each must equal a plain twin, and `agreement.agrees` drops one that does not.

slots         a cache slot for each row, so that rows can join   engine.contexts.PaddedContext
cache         a padded batch's cache, written in place           transformers' DynamicLayer
depth         a frame's later codebooks, block by block          the whole depth decoder
graphs        a step, or a frame's later codebooks, replayed     the same work, called directly
packing       one row without padding, shared openings once      a padded batch
fused_blocks  Llama-style blocks, with joined weights            transformers' blocks
attention     the log-sum-exp of a fused kernel                  `attention.chunked`
linear        float32 products through oneDNN                    torch's linear layers
cpu_kernels   attention a head at a time, through oneDNN         torch's attention
wav2vec2      the feature encoder, a tile at a time              transformers' encoder

They work on modules and tensors, and know no model family. `overrides` puts them in place, and
`watch` reads chosen heads' attention on either path.
"""
