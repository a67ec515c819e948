"""Front-to-back order: from boxes, from a depth map, over time."""
