"""Drawings, terminal tables and HTML reports."""
