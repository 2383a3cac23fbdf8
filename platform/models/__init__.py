"""Networks, losses, the phases of a pipeline, and the saved model."""
