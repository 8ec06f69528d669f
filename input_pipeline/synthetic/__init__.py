"""Procedural scenes, for training without a data set."""
