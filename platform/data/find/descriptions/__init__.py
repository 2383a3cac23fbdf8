"""The files that describe a task: a label file, or a dataset.json."""
