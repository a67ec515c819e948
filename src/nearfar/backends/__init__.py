"""OpenVINO, PyTorch networks, hub models and the model directory."""
