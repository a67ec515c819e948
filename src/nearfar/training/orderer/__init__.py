"""Training of the orderer on simulated and annotated scenes."""
