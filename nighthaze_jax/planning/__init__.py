"""The memory and time that a config needs on hardware that is not present."""
