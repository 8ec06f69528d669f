"""Fog removal, stage 2: the RGB network. docs/fog.md describes each field."""

from ml_collections import ConfigDict

from nighthaze_jax.configs import fog_gray


def get_config(variant: str = "paper") -> ConfigDict:
    """Returns the settings of `fog_gray`, plus the consistency losses."""
    config = fog_gray.get_config(variant)
    config.stage = "fog_rgb"

    loss = config.loss
    loss.multiplier = 1.0  # Eq. 2: multiplier consistency with the grayscale network.
    loss.structure = 0.1  # Eq. 3: consistency of the self-similarity of DINO's keys.
    loss.consistency_on_real = True  # Also apply Eq. 2 and 3 to the unpaired images of data.hazy.
    loss.consistency_reduction = "rms"  # Root mean square, or "norm": the L2 norm as printed.

    config.structure = structure = ConfigDict()
    structure.weights = "timm/vit_base_patch8_224.dino"  # DINO ViT-B/8, frozen.
    structure.size = 224  # The ViT's input resolution.

    if variant == "compact":
        structure.update(weights="facebook/dinov2-small", size=84)

    if variant in ("demo", "test"):
        structure.update(weights="random", size=config.data.crop)
    return config
