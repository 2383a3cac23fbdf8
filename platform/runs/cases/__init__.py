"""A run's cases: checking each once, and remembering the result."""
