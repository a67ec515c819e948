"""transformers detectors: run in PyTorch, or exported once and run in OpenVINO."""
