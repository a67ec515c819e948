"""Predictor, loading by name, batches, resuming and Ray."""
