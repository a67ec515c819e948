"""Scene, boxes, camera, relations, class names, configuration and errors."""
