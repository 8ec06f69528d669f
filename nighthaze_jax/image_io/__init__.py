"""Image decoding, encoding and array conversion on the host."""
