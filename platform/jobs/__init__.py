"""One function for each command. With `omtseg.infer.Segmenter`, these are the Python interface."""
