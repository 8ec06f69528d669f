"""The procedural night scenes under mild haze, for refinement without a data set."""

import jax
import numpy as np

from nighthaze_jax.image_io.arrays import normalize_to_float, quantize_to_uint8
from nighthaze_jax.input_pipeline.loader import make_center_crop
from nighthaze_jax.input_pipeline.synthetic.night_scenes import NightScenes
from nighthaze_jax.input_pipeline.synthetic.scene_source import SceneSource
from nighthaze_jax.night.augmentation import AugmentationConfig, make_degrade_fn
from nighthaze_jax.night.light_maps import generate_light_maps


class HazyScenes(SceneSource):
    """A source of `count` hazy uint8 images [size, size, 3], determined by `seed`."""

    def __init__(self, count: int, size: int, seed: int) -> None:
        scenes, rng = NightScenes(count, size, seed), np.random.default_rng(seed)
        clear = np.stack([make_center_crop(size)(scenes[index], rng) for index in range(count)])
        config = AugmentationConfig(
            regions=0,
            glow_size=(size / 15, size / 3),
            severe_fraction=0.0,
            mild_t=(0.25, 0.7),
            mild_glow=0.5,
            mild_lamp_glow=2.0,
        )
        degrade = jax.jit(jax.vmap(make_degrade_fn(config), (0, 0, None)))
        keys = jax.random.split(jax.random.key(seed), count)
        hazy = degrade(keys, normalize_to_float(clear), generate_light_maps(count, seed))
        super().__init__(count, "hazy", quantize_to_uint8(np.asarray(hazy)).__getitem__)
