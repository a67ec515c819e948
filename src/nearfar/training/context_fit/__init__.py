"""Fitting of a context to a detector and an annotated dataset."""
