"""Training the keypoint network."""
