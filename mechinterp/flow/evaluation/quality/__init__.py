"""Scores of a clip beyond its words: likeness to a speaker, and predicted naturalness."""

SAMPLE_RATE = 16_000
