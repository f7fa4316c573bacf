"""Builds `demo-letters` from the voice of `demo`, in float32 throughout."""
