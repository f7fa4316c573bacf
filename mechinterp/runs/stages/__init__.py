"""The stages of a run. Each does only what the folder lacks."""
