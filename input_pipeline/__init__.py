"""The input pipeline: from image files and prepared data sets to uint8 batches."""
