"""NightHaze, stage 1: self-prior learning. docs/nighthaze.md gives the source of each value."""

from ml_collections import ConfigDict

from nighthaze_jax.configs.common import base_config, scale_for_pod


def get_config(variant: str = "paper") -> ConfigDict:
    """Returns the paper's hyperparameters, with the overrides of `variant`."""
    config = base_config("prior", variant)
    config.steps = 20_000
    config.batch_size = 128
    config.optimizer.learning_rate = 1.5e-4

    config.model = ConfigDict()
    config.model.name = "vit_l"
    config.model.pretrained = "auto"  # MAE's weights, if they exist for `model.name`.

    config.loss = "l1"  # As in Fig. 2. Section 3.1 says "mse".
    config.edge_weight = 0.0  # Weight of the same loss on image gradients.
    config.lamp_weight = 0.0  # Additional weight of saturated target pixels.

    config.data = ConfigDict()
    config.data.clear = ""  # Clear night images. Empty selects procedural scenes.
    config.data.val = ""
    config.data.hazy = ""  # Hazy night images to extract light maps from.
    config.data.light_maps = ""
    config.data.daytime = ""  # Daytime images, used as identity pairs.
    config.data.daytime_share = 0.08
    config.data.photo_size = 512  # Short side in pixels, before cropping.
    config.data.crop = 224
    config.data.min_max = True  # Per-image min-max normalization.

    config.augment = get_paper_augmentation()
    config.street = _get_street_haze()

    if variant == "pod":
        scale_for_pod(config, 8)

    if variant in ("compact", "demo", "test"):
        config.update(batch_size=8, steps=2000)
        config.optimizer.update(name="muon", learning_rate=5e-3)
        config.model.name = "compact"
        config.data.update(photo_size=256, min_max=False)
        # With only severe samples, a small model over-enhances real images and dims light sources.
        config.augment.update(severe_fraction=0.5, mild_t=(0.2, 1.1))
        config.augment.update(mild_glow=0.5, mild_lamp_glow=2.0)

    if variant == "demo":
        config.steps = 600

    if variant == "test":
        config.steps = 20
        config.model.name = "compact_tiny"
        config.optimizer.name = "adam"  # Compiles faster than Muon.
        config.data.update(photo_size=48, crop=32)
        config.augment.update(region_size=8, glow_size=(2.0, 12.0))
    return config


def get_paper_augmentation() -> ConfigDict:
    """Returns the paper's values for Eq. 1, `I = W*J + (1 - W)*L + noise`."""
    augment = ConfigDict()

    # The blend weight W.
    augment.t = (0.001, 0.1)
    augment.regions = 8
    augment.region_size = 64
    augment.region_change = (0.0, 0.04)

    # The Gaussian glows on the light map L.
    augment.glow_count = (2, 10)
    augment.glow_size = (15.0, 80.0)
    augment.glow_sigma_per_size = 0.425  # The size is the full width at half maximum.
    augment.glow_amplitude = (0.1, 0.5)
    augment.glow_tint = 0.3

    # The noise is noise_weight * t[1] * a standard normal truncated to (0, 3).
    augment.noise_weight = 0.1

    # The severity mix of Table 2. The `mild_*` fields apply to the samples that are not severe.
    augment.severe_fraction = 1.0
    augment.mild_t = (0.2, 1.0)
    augment.mild_noise_weight = 0.02
    augment.mild_glow = 1.0
    augment.mild_lamp_glow = 0.0
    return augment


def _get_street_haze() -> ConfigDict:
    """Returns the fields of the street haze simulation, which is not in the paper."""
    street = ConfigDict()
    street.share = 0.0  # Probability that it replaces Eq. 1.
    street.clear_share = 0.15  # Probability that it adds no haze.

    # The input.
    street.density = (0.08, 1.6)  # Optical depth.
    street.halo = (0.4, 4.0)  # Peak optical density of a halo.
    street.dimming = 0.0  # Attenuation of the illumination.
    street.blur = 0.7
    street.contrast = 0.0  # Strength of the tone curve.
    street.noise = (1e-3, 0.012)  # Standard deviation of the sensor noise.
    street.jpeg = (0.0, 6.0)  # Quantization step. 8 is close to quality 75.

    # The target.
    street.kept = 0.08  # Residual fraction of the optical depth.
    street.kept_halo = 0.08  # Residual fraction of the halos.
    street.unveil = 0.0  # Fraction of the clear image's airlight to subtract.
    return street
