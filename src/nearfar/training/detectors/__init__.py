"""Training Faster R-CNN and DETR."""
