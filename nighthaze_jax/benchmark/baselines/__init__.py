"""Baselines: PyTorch ports of the models and training steps, and a classical dehazer."""
