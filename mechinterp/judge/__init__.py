"""Audio to words, and words to counts and labels."""

VERSION = 2  # rises whenever the same audio or transcript could get a different count
DEFAULT_JUDGE = "facebook/wav2vec2-large-960h-lv60-self"  # the one that the paper used
SMALL_JUDGE = "facebook/wav2vec2-base-960h"
