"""Recipes, augmentation, the training loop and export."""
