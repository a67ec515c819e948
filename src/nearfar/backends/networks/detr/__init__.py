"""DETR from transformers, adapted for fine-tuning and export."""
