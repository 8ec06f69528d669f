"""NightHaze, stage 2: self-refinement. docs/nighthaze.md gives the source of each value."""

from ml_collections import ConfigDict

from nighthaze_jax.configs.common import base_config, scale_for_pod
from nighthaze_jax.configs.prior import get_paper_augmentation


def get_config(variant: str = "paper") -> ConfigDict:
    """Returns the paper's hyperparameters, with the overrides of `variant`."""
    config = base_config("refine", variant)
    config.steps = 10_000
    config.batch_size = 16
    config.optimizer.learning_rate = 2e-5
    config.val_examples = 16

    config.data = ConfigDict()
    config.data.hazy = ""  # Hazy night images. Empty selects procedural scenes.
    config.data.val = ""
    config.data.light_maps = ""

    # The student's input is already hazy, so Eq. 1 uses only mild samples.
    config.augment = get_paper_augmentation()
    config.augment.update(severe_fraction=0.0, mild_t=(0.6, 1.0), mild_glow=0.5)

    # The pseudo labels and confidence masks of Eq. 2.
    config.labels = ConfigDict()
    config.labels.margin = 32  # Image size minus window size: 256 - 224.
    config.labels.stride = 4
    config.labels.max_variance = 0.005
    config.labels.refresh_every = 0  # 0 selects steps / 20. 1 is the paper's literal procedure.

    # The gate of Eq. 3.
    config.gate = ConfigDict()
    config.gate.enabled = True
    config.gate.metric = "clipiqa"
    config.gate.clip_weights = "timm/resnet50_clip.openai"
    config.gate.threshold = 0.0
    config.gate.patience = 100  # Consecutive rejections before a warning.

    # The teacher's EMA.
    config.teacher = ConfigDict()
    config.teacher.decay = 0.9999
    config.teacher.at_steps = 10_000  # Any other run length keeps the total, decay ** at_steps.

    if variant == "pod":
        scale_for_pod(config, 16)

    if variant in ("compact", "demo", "test"):
        config.update(batch_size=4, steps=1000)
        config.optimizer.learning_rate = 1e-4
        config.labels.stride = 8

    if variant in ("demo", "test"):
        config.gate.metric = "contrast"  # Needs no download.
        config.update(steps=100, val_examples=8)
        config.labels.refresh_every = 10

    if variant == "test":
        config.update(batch_size=8, steps=40)
        config.optimizer.learning_rate = 1e-3
        config.labels.update(margin=8, stride=4)
        config.augment.update(region_size=8, glow_size=(2.0, 12.0))
    return config
