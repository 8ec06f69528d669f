"""Key converters, one per source of pre-trained weights."""
