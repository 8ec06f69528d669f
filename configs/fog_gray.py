"""Fog removal, stage 1: the grayscale network. docs/fog.md describes each field."""

from ml_collections import ConfigDict

from nighthaze_jax.configs.common import base_config, scale_for_pod


def get_config(variant: str = "paper") -> ConfigDict:
    """Returns the `paper` settings, with the overrides of `variant`."""
    config = base_config("fog_gray", variant)
    config.steps = 40_000
    config.batch_size = 16  # Per data stream.
    config.optimizer.learning_rate = 2e-4

    config.model = model = ConfigDict()
    model.name = "fog"
    model.multiplier = True  # Multiply the encoder's features by the learned multiplier M.
    model.rounds = 0  # Rounds of uncertainty feedback.

    config.discriminator = discriminator = ConfigDict()
    discriminator.width = 64  # Channels of the PatchGAN's first layer.
    discriminator.learning_rate = 2e-4

    config.loss = loss = ConfigDict()  # The weights of Eq. 7.
    loss.mse = 1.0
    loss.uncertainty = 1.0  # Eq. 6.
    loss.adversarial = 0.005
    loss.mse_only = False  # Ablation: disables all other terms.

    config.data = data = ConfigDict()
    data.clear = ""  # Clear images, for synthetic pairs and for the discriminator.
    data.depth = ""  # Depth maps of data.clear.
    data.depth_is_inverse = False  # Whether they store disparity.
    data.pairs = ""  # Real foggy images with ground truth.
    data.hazy = ""  # Unpaired real foggy images.
    data.val = ""  # Defaults to a held-out split.
    data.photo_size = 512  # The short side after resizing, in pixels.
    data.crop = 256

    # Augmentation, which the paper does not use. Each value is in [0, 1].
    data.pair_variety = 0.0  # Flips, color jitter and fog reduction of real pairs.
    data.pair_swap = 0.0  # Probability of replacing a real pair's scene with one of data.clear.
    data.muting = 0.0  # Desaturation of clear images.
    data.flattening = 0.0  # Contrast reduction of clear images.

    # Eq. 1: I = J * t + A * (1 - t), t = exp(-beta * depth). Ranges are sampled per image.
    config.fog = fog = ConfigDict()
    fog.beta = (0.015, 0.15)  # Scattering coefficient per meter, log-uniform.
    fog.patchiness = (0.0, 0.6)  # Spatial standard deviation of ln(beta).
    fog.light = (0.5, 1.0)  # Atmospheric light A.
    fog.tint = (0.0, 0.3)  # Maximum attenuation of each channel of A.
    fog.light_variation = (0.0, 0.12)  # Relative spatial standard deviation of A.
    fog.noise = (0.0, 0.005)  # Standard deviation of the sensor noise.
    fog.jpeg = (0.0, 0.0)  # JPEG quantization step; 8 is about quality 75.
    fog.outdoors = 0.0  # Probability of an overcast sky and a vertical depth gradient.
    fog.smoke = 0.0  # Probability of smoke: denser, bluer and non-homogeneous.

    if variant == "pod":
        scale_for_pod(config, 16)
        discriminator.learning_rate = config.optimizer.get_oneway_ref("learning_rate")

    if variant in ("compact", "demo"):
        config.update(batch_size=4, steps=500)
        config.optimizer.update(name="muon", learning_rate=3e-3)
        model.name = "fog_compact"
        discriminator.width = 8
        data.update(photo_size=160, crop=128)
        data.pair_variety = 0.7  # Without it, a few real pairs are overfit in hundreds of steps.

    if variant == "demo":
        config.steps = 200
        config.optimizer.update(name="adam", learning_rate=2e-3)  # Compiles faster than Muon.
        data.update(photo_size=80, crop=64)

    if variant == "test":
        config.update(batch_size=8, steps=20)
        config.optimizer.learning_rate = 3e-3
        model.name = "fog_tiny"
        discriminator.width = 2
        data.update(photo_size=36, crop=32)
    return config
