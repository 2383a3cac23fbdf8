"""Sweeps over any setting, on Ray Tune."""
