"""Inference with a trained model, on arrays and files of any size."""
