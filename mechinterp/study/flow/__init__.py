"""Training, evaluating and diagnosing flow models."""
