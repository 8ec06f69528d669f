"""The final training run of the shipped model `fog`: fine-tuning on synthetic smoke."""

from ml_collections import ConfigDict

from nighthaze_jax.configs.shipped import fog


def get_config(_variant: str = "compact") -> ConfigDict:
    """Returns the settings that fine-tune the result of `shipped/fog.py`."""
    config = fog.get_config()
    config.update(steps=1200, seed=1)
    config.optimizer.learning_rate = 1.5e-3
    # Where transmission is near 0, MSE favors the conditional mean, which has fewer artifacts.
    config.loss.mse = 200.0
    # Distinguishing smoke from sky requires the image's full height as context.
    config.data.crop = config.data.photo_size
    config.data.flattening = 1.0  # Contrast reduction of clear images.
    config.fog.smoke = 0.5  # Probability of smoke.
    return config
