"""Array operations for models, losses and augmentation.

A function `NAME_plain` defines an operation, and is what every accelerator runs. `NAME` selects
between it and an equivalent rewrite in `ops.cpu`. `NAME` is jitted, so that both forms are traced
once per shape instead of once per call.
"""
