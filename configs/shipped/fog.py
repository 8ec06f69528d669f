"""The RGB training run of the shipped model `fog`. docs/model-card.md has the commands."""

from ml_collections import ConfigDict

from nighthaze_jax.configs import fog_rgb


def get_config(_variant: str = "compact") -> ConfigDict:
    """Returns `fog_rgb:compact` with only the MSE and uncertainty losses, and more varied data."""
    config = fog_rgb.get_config("compact")
    config.update(steps=4000, batch_size=8)
    config.update(log_every=250, val_every=500, checkpoint_every=500, val_examples=32)
    config.loss.update(multiplier=0.0, structure=0.0, adversarial=0.0)

    config.data.pair_swap = 0.8  # Probability of replacing a real pair's scene.
    config.data.muting = 0.7  # Desaturation of clear images.

    config.fog.beta = (0.004, 0.15)  # Scattering coefficient per meter; includes light haze.
    config.fog.patchiness = (0.0, 1.0)  # Spatial standard deviation of ln(beta).
    config.fog.light = (0.4, 1.0)  # Atmospheric light A.
    config.fog.noise = (0.0, 0.006)  # Standard deviation of the sensor noise.
    config.fog.jpeg = (0.0, 4.0)  # JPEG quantization step.
    config.fog.outdoors = 0.6  # Probability of an overcast sky.
    return config
