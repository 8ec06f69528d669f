"""Random-access sources of decoded examples."""
