"""Loading and validation of configs."""
