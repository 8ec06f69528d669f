"""One config file per stage. Each defines `get_config(variant)`, for a variant in `VARIANTS`."""

VARIANTS = (
    "paper",  # The published hyperparameters.
    "pod",  # The paper's example count, in larger batches for many accelerators.
    "compact",  # A small model that trains on a CPU.
    "demo",  # A short run of the small model.
    "test",  # A few steps of a tiny model.
)
