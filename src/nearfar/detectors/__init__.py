"""Detectors: each maps a frame to scored boxes."""
