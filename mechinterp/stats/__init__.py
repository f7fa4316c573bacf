"""Intervals and tests that know nothing about speech."""
