"""Which images of a folder form a case, judged by their paths alone."""
