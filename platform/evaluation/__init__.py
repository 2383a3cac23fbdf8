"""Scoring folders of masks: a pair of masks, the work on one case, and what all the cases show together."""
