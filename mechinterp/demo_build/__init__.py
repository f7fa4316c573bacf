"""Rebuilds the bundled demo models from nothing: `python -m mechinterp.demo_build --help`."""
