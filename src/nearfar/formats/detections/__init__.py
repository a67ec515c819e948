"""Readers and writers of detections and scenes."""
