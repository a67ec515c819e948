"""Context for any detector: in its labels, in its training, and after it."""
