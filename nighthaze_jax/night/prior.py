"""Self-prior learning: the model learns to restore clear images that Eq. 1 has degraded."""

import logging
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from nighthaze_jax.config.validation import validate_crop_size, validate_ranges
from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.loader import Batch, Stream, make_batch_dataset, make_random_crop
from nighthaze_jax.input_pipeline.synthetic.night_scenes import NightScenes
from nighthaze_jax.metrics.full_reference import compute_psnr_with_baselines
from nighthaze_jax.models.architectures import (
    get_architecture,
    init_params,
    make_apply_fn,
    serialize_module,
)
from nighthaze_jax.night.augmentation import (
    AUGMENTATION_RANGES,
    AugmentationConfig,
    Degrade,
    degrade_image,
    make_degrade_fn,
)
from nighthaze_jax.night.light_maps import LARGEST_BANK_SHAPE, load_light_maps
from nighthaze_jax.night.street_haze import (
    STREET_HAZE_RANGES,
    StreetHazeConfig,
    make_street_haze_pair,
)
from nighthaze_jax.runtime.platforms import Platform
from nighthaze_jax.training.datasets import list_field_files, load_train_and_val, make_image_source
from nighthaze_jax.training.optimizer import Optimizer, average_over_microbatches
from nighthaze_jax.training.stage import InputShapes, Metrics, PyTree, Stage, Streams, Validation
from nighthaze_jax.weights.convert.mae import MAE_HUB_NAMES, load_mae_checkpoint
from nighthaze_jax.weights.model_file import Model, load_model

_LOSS_FUNCTIONS = {"l1": jnp.abs, "mse": jnp.square}
_CONFIG_RANGES = {
    "edge_weight": (0, math.inf),
    "lamp_weight": (0, math.inf),
    "data.daytime_share": (0, 1),
}

_log = logging.getLogger(__name__)


class PriorState(NamedTuple):
    """The model's parameters and the optimizer state."""

    params: PyTree
    opt_state: optax.OptState


class PairKeys(NamedTuple):
    """The independent random keys of one training pair."""

    degrade: jax.Array
    use_street_haze: jax.Array
    street_haze: jax.Array
    use_daytime: jax.Array
    daytime_exposure: jax.Array


def split_pair_key(key: jax.Array) -> PairKeys:
    """Splits the key of one example into the keys that `Prior.make_pair` uses."""
    return PairKeys(*jax.random.split(key, len(PairKeys._fields)))


class Prior(Stage[PriorState]):
    """The first stage of NightHaze, which trains on clear night images.

    Args:
        config: A config with the fields of `configs/prior.py`.
        module: A custom network that replaces `config.model`.
        degrade: A custom augmentation that replaces Eq. 1 in training, but not in validation.
        platform: The target to trace for. It defaults to that of JAX's default device.
    """

    usage_flags = "--config.data.clear=CLEAR_NIGHT_IMAGES --config.data.hazy=HAZY_NIGHT_IMAGES"
    image_names = ("degraded", "restored", "clear")

    def __init__(
        self,
        config: ConfigDict,
        module: nn.Module | None = None,
        degrade: Degrade | None = None,
        platform: Platform | None = None,
    ) -> None:
        super().__init__(config, platform)
        if config.loss not in _LOSS_FUNCTIONS:
            raise UserError(f"loss must be {' or '.join(_LOSS_FUNCTIONS)}, got {config.loss!r}.")
        validate_ranges(config, _CONFIG_RANGES | AUGMENTATION_RANGES | STREET_HAZE_RANGES)
        self._custom_module = module
        if config.init_from:
            module = load_model(config.init_from, module).module
        module = module or get_architecture(config.model.name)
        self.module = self.execution.configure_module(module)
        self.predict = make_apply_fn(self.module)
        self.compiler_options = self.execution.get_compiler_options(self.module)
        self.degrade = degrade or make_degrade_fn(AugmentationConfig(**config.augment))
        self.optimizer = Optimizer(config.optimizer, config.steps)
        validate_crop_size(config, module, 16)

    def load_streams(self) -> Streams:
        """Returns random crops of `data.clear`, and for training also of `data.daytime` if set."""
        config, size = self.config, self.config.data.photo_size
        train, val = load_train_and_val(
            config, "clear", size, lambda: (NightScenes(512, size, 0), NightScenes(64, size, 1))
        )
        transform = make_random_crop(config.data.crop)
        train_streams = {"clear": Stream(train, transform)}
        if config.data.daytime:
            daytime = make_image_source(config, list_field_files(config, "daytime"), size)
            train_streams["daytime"] = Stream(daytime, transform)
        return Streams(train_streams, {"clear": Stream(val, transform)})

    def load_frozen(self) -> np.ndarray:
        """Returns the bank of light maps."""
        return load_light_maps(self.config.data.light_maps, self.config.data.hazy)

    def load_start(self) -> PyTree:
        """Returns the parameters of `init_from`, else of `model.pretrained`, else None."""
        if self.config.init_from:
            return load_model(self.config.init_from, self._custom_module).params
        model_name, source = self.config.model.name, self.config.model.pretrained
        if source == "auto":
            source = "" if self._custom_module else MAE_HUB_NAMES.get(model_name, "")
        if source in ("", "none"):
            return None
        remedy = (
            "set --config.model.pretrained to a directory that contains them, or to none to train "
            "from scratch"
        )
        pretrained = load_mae_checkpoint(source, remedy)
        architecture = serialize_module(pretrained.module)
        if architecture != serialize_module(self.module):
            raise UserError(
                f"model.pretrained={source} has the architecture {architecture}, which does not "
                f"match model.name={model_name}. Set --config.model.name to that architecture."
            )
        _log.info("Starting from %s.", source)
        return pretrained.params

    def init(self, key: jax.Array, start: PyTree) -> PriorState:
        """Returns the initial state, with random parameters if `start` is None."""
        params = start or init_params(self.module, key, self.config.data.crop)
        return PriorState(params, self.optimizer.init(params))

    def make_pair(
        self, key: jax.Array, example: Batch, light_maps: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the input and the target, each [crop, crop, 3], of one uint8 example."""
        keys, street = split_pair_key(key), StreetHazeConfig(**self.config.street)
        clear = jnp.divide(example["clear"], 255)
        pair = self.degrade(keys.degrade, clear, light_maps), clear
        if street.share:
            street_pair = make_street_haze_pair(keys.street_haze, clear, light_maps, street)
            if street.share == 1:  # A static choice lets XLA eliminate Eq. 1 as dead code.
                pair = street_pair
            else:
                use_street_haze = jax.random.bernoulli(keys.use_street_haze, street.share)
                pair = optax.tree.where(use_street_haze, street_pair, pair)
        if "daytime" in example:
            # Identity pairs keep the model from treating a bright sky as haze.
            use_daytime = jax.random.bernoulli(keys.use_daytime, self.config.data.daytime_share)
            exposure = jax.random.uniform(keys.daytime_exposure, minval=0.7, maxval=1.7)
            daytime = jnp.minimum(example["daytime"] / 255 * exposure, 1)
            pair = optax.tree.where(use_daytime, (daytime, daytime), pair)
        return pair

    def compute_loss(self, params: PyTree, degraded: jax.Array, clear: jax.Array) -> jax.Array:
        """Returns the scalar reconstruction loss of a batch [n, crop, crop, 3]."""
        loss_fn = _LOSS_FUNCTIONS[self.config.loss]
        error = self.predict(params, degraded) - clear
        # Light sources cover few pixels, so `lamp_weight` raises the weight of saturated targets.
        loss = ((1 + self.config.lamp_weight * clear**8) * loss_fn(error)).mean()
        if self.config.edge_weight:
            edge_loss = sum(loss_fn(jnp.diff(error, axis=axis)).mean() for axis in (1, 2))
            loss += self.config.edge_weight * edge_loss
        return loss

    def step(
        self, state: PriorState, frozen: jax.Array, batch: Batch, key: jax.Array, step: jax.Array
    ) -> tuple[PriorState, Metrics]:
        """Augments the batch and applies one optimizer update."""

        def compute_loss_and_grads(microbatch: tuple[jax.Array, Batch]) -> tuple[jax.Array, PyTree]:
            pairs = jax.vmap(self.make_pair, (0, 0, None))(*microbatch, frozen)
            # Without the barrier, XLA recomputes the augmentation in each fusion that reads it.
            degraded, clear = jax.lax.optimization_barrier(pairs)
            return jax.value_and_grad(self.compute_loss)(state.params, degraded, clear)

        # Per-example keys make the result independent of sharding and of `accumulate`.
        keys = jax.random.split(key, len(batch["clear"]))
        loss, grads = average_over_microbatches(
            compute_loss_and_grads, (keys, batch), self.config.accumulate
        )
        params, opt_state, metrics = self.optimizer.update(*state, grads, step)
        return PriorState(params, opt_state), {"loss": loss, **metrics}

    def validate(
        self, state: PriorState, frozen: jax.Array, batch: Batch, keys: jax.Array
    ) -> Validation:
        """Returns PSNR under the paper's augmentation, so that all runs are comparable."""
        clear = batch["clear"] / 255
        degrade = jax.vmap(make_degrade_fn(AugmentationConfig()), (0, 0, None))
        degraded = degrade(keys, clear, frozen)
        restored = jnp.clip(self.predict(state.params, degraded), 0, 1)
        metrics = compute_psnr_with_baselines(restored, degraded, clear)
        return Validation(metrics, [degraded, restored, clear])

    def export(self, state: PriorState) -> dict[str, Model]:
        """Returns the trained network as `model`."""
        data = self.config.data
        return {"model": Model(self.module, state.params, data.crop, data.photo_size)}

    def get_input_shapes(self) -> InputShapes:
        """Returns the shapes of the largest light map bank and of a batch of uint8 crops."""
        data = self.config.data
        images = jax.ShapeDtypeStruct((self.config.batch_size, data.crop, data.crop, 3), np.uint8)
        stream_names = ("clear", "daytime") if data.daytime else ("clear",)
        return InputShapes(LARGEST_BANK_SHAPE, dict.fromkeys(stream_names, images))

    @classmethod
    def make_preview(cls, config: ConfigDict, example_count: int = 8) -> dict[str, jax.Array]:
        """Returns the terms of Eq. 1 by caption, or the training pairs if `street.share` > 0."""
        stage = cls(config)
        batch = make_batch_dataset(stage.load_streams().train, example_count, config.seed)[0]
        clear, light_maps = batch["clear"] / 255, stage.load_frozen()
        keys = jax.random.split(jax.random.key(config.seed), example_count)
        if config.street.share:
            make_pairs = jax.jit(jax.vmap(stage.make_pair, (0, 0, None)))
            degraded, target = make_pairs(keys, batch, light_maps)
            return {"clear": clear, "target": target, "degraded": degraded}
        degrade = jax.jit(jax.vmap(degrade_image, (0, 0, None, None)), static_argnums=3)
        degraded, light, weight = degrade(
            keys, clear, light_maps, AugmentationConfig(**config.augment)
        )
        weight /= weight.max(axis=(1, 2), keepdims=True)
        return {"clear": clear, "light": light, "weight / maximum": weight, "degraded": degraded}
