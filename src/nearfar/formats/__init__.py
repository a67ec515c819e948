"""Readers and writers of file formats, one module per format, to and from the core types."""
