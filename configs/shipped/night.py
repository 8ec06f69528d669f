"""The training config of the shipped model `night`. docs/model-card.md has the commands."""

from ml_collections import ConfigDict

from nighthaze_jax.configs import prior


def get_config(_variant: str = "compact") -> ConfigDict:
    """Returns `prior:compact` with street haze instead of Eq. 1. The variant is ignored."""
    config = prior.get_config("compact")
    config.steps = 8000
    config.optimizer.learning_rate = 4e-3
    config.optimizer.warmup_fraction = 0.02
    config.edge_weight = 1.0
    config.lamp_weight = 2.0
    config.data.crop = config.data.photo_size  # Inference then needs only one row of windows.

    config.street.share = 1.0
    config.street.clear_share = 0.1
    config.street.density = (0.1, 1.8)
    config.street.dimming = 0.6
    config.street.contrast = 1.0
    config.street.kept = 0.03
    config.street.kept_halo = 0.08
    config.street.unveil = 0.75

    config.update(log_every=250, val_every=3000, checkpoint_every=500, val_examples=16)
    return config
