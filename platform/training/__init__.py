"""Shards, the feed, augmentation, optimisers and the training loop. None of it needs Ray."""
