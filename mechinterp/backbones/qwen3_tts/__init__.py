"""Qwen3-TTS, rebuilt from transformers' own classes."""
