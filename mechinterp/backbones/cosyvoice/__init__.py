"""CosyVoice2: its language model from transformers' Qwen2, and its audio from the user's checkout."""
