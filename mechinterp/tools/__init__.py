"""Commands that need no study."""
