"""The run's folder: its cases, its stages and their keys, and the model that it publishes."""
