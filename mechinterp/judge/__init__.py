"""Audio to words, and words to counts and labels."""

VERSION = 1  # rises whenever the same audio or transcript could get a different count
