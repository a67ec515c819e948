"""Thin wrappers of transformers models, by hub id or directory."""
