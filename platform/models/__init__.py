"""Networks, losses, the training step and the saved model."""
