"""Data set detection and file name matching."""
