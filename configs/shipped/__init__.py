"""The training configs of the shipped models."""
