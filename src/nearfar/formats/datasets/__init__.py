"""Readers of annotated datasets."""

from nearfar.formats.datasets.reader import read_dataset

__all__ = ["read_dataset"]
