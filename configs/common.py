"""The fields that all stages have in common. docs/training.md describes them."""

from ml_collections import ConfigDict

_MAX_WARMUP_FRACTION = 0.2


def base_config(stage: str, variant: str) -> ConfigDict:
    """Returns the common fields. A stage adds `steps`, `batch_size` and the learning rate."""
    config = ConfigDict()
    config.stage = stage
    config.variant = variant
    config.seed = 0
    config.init_from = ""  # A workdir or model file with the initial parameters.

    config.optimizer = ConfigDict()
    config.optimizer.name = "adam"
    config.optimizer.b1 = 0.9
    config.optimizer.b2 = 0.95
    config.optimizer.clip_norm = 1.0  # Global gradient norm. 0 disables clipping.
    config.optimizer.warmup_fraction = 0.05
    config.optimizer.decay = "cosine"

    config.log_every = 10 if variant == "test" else 50
    config.val_every = {"test": 20, "demo": 200, "compact": 500}.get(variant, 1000)
    config.checkpoint_every = config.val_every
    config.val_examples = {"test": 8, "demo": 64}.get(variant, 128)

    config.precision = "auto"
    config.accumulate = 1  # Microbatches per step.
    config.remat = False  # Activation checkpointing.
    config.mesh = ConfigDict({"fsdp": 1})
    config.loader = ConfigDict({"threads": 0, "cache_gb": 4.0})
    return config


def scale_for_pod(config: ConfigDict, batch_multiplier: int) -> None:
    """Multiplies `batch_size` and divides `steps` by `batch_multiplier`, in place.

    Following You et al. (arXiv 1901.08256), the learning rate scales with the square root of the
    batch size, and the warmup fraction scales linearly, here up to 0.2. Both are lazy references,
    so they also follow a later override of `batch_size`.
    """
    optimizer = config.optimizer
    batch_ratio = config.get_ref("batch_size").to_float() / config.batch_size
    optimizer.learning_rate = optimizer.learning_rate * batch_ratio**0.5
    # A FieldReference has no lazy `min`, so this uses min(x, 0) = (x - |x|) / 2.
    excess = optimizer.warmup_fraction * batch_ratio - _MAX_WARMUP_FRACTION
    optimizer.warmup_fraction = _MAX_WARMUP_FRACTION + (excess - abs(excess)) / 2
    config.batch_size *= batch_multiplier
    config.steps //= batch_multiplier
    config.checkpoint_every = config.val_every = 250
    config.mesh.fsdp = 0
