"""The axis names used in annotations, HDF5 files and figures.

item      one take, or one row of a batch
layer     a decoder block, numbered from 0
head      an attention head
frame     a generated step; row t of every capture is the position that predicts frame t
text      a token of the text being spoken, as an attention column
width     the hidden dimension
codebook  one of the codes that make up a frame
position  a place in the whole sequence: the prompt, then the frames
"""

HIDDEN = ("layer", "frame", "width")
ATTENTION = ("layer", "head", "frame", "text")
FRAMES = ("frame", "codebook")
