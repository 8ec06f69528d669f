"""Fog removal, stage 3: uncertainty feedback. docs/fog.md describes each field."""

from ml_collections import ConfigDict

from nighthaze_jax.configs import fog_rgb


def get_config(variant: str = "paper") -> ConfigDict:
    """Returns the settings of `fog_rgb`, with feedback and half as many steps."""
    config = fog_rgb.get_config(variant)
    config.stage = "fog_feedback"
    config.model.rounds = 2  # The paper uses two or three.
    config.steps //= 2

    if variant in ("compact", "demo"):
        config.optimizer.learning_rate /= 3
    return config
