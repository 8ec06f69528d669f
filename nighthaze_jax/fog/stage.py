"""The three fog stages: grayscale, RGB with consistency losses, and uncertainty feedback."""

import functools
import math
import os
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from ml_collections import ConfigDict

from nighthaze_jax.config.validation import validate_crop_size, validate_ranges
from nighthaze_jax.errors import UserError
from nighthaze_jax.fog import losses
from nighthaze_jax.fog.augmentation import AUGMENTATION_RANGES, AugmentationConfig, augment_batch
from nighthaze_jax.fog.batches import Examples, assemble_examples, interleave_batches, unpack_batch
from nighthaze_jax.fog.networks import Networks, load_networks, make_abstract_networks
from nighthaze_jax.fog.streams import get_batch_shapes, load_fog_streams
from nighthaze_jax.fog.structure import (
    KeyExtractor,
    load_key_extractor,
    make_abstract_key_extractor,
    visualize_features,
    visualize_structure,
)
from nighthaze_jax.fog.synthesis import (
    FOG_RANGES,
    Degrade,
    FogConfig,
    add_fog,
    make_pair_fn,
    split_color_and_depth,
)
from nighthaze_jax.input_pipeline.loader import Batch, make_batch_dataset
from nighthaze_jax.metrics.full_reference import compute_psnr_with_baselines
from nighthaze_jax.models.architectures import get_architecture, init_params, make_apply_fn
from nighthaze_jax.models.fog import MAX_ROUNDS, FogNetwork, FogOutputs
from nighthaze_jax.models.patchgan import PatchGan
from nighthaze_jax.runtime.platforms import Platform
from nighthaze_jax.training.optimizer import Optimizer, average_over_microbatches
from nighthaze_jax.training.sharding import all_gather_params
from nighthaze_jax.training.stage import InputShapes, Metrics, PyTree, Stage, Streams, Validation
from nighthaze_jax.weights.model_file import Model

_DATA_FLAGS = "--config.data.clear=CLEAR_IMAGES --config.data.hazy=FOGGY_IMAGES"


class GanParams(NamedTuple):
    """One tree for each of the two trained networks."""

    generator: PyTree
    discriminator: PyTree


class FogState(NamedTuple):
    """The checkpointed state of a fog stage."""

    params: GanParams
    opt_states: GanParams


class FrozenNetworks(NamedTuple):
    """The networks that the consistency losses evaluate. Each is None if no loss requires it."""

    grayscale_network: Callable[[jax.Array], FogOutputs] | None = None
    key_extractor: KeyExtractor | None = None


class FogStage(Stage[FogState]):
    """Trains a `FogNetwork` and a PatchGAN discriminator on Eq. 7.

    Attributes:
        grayscale: Whether the generator maps grayscale images to grayscale images, or RGB to RGB.
            Each subclass declares it.
        module: The generator.
        discriminator: The discriminator.
        loss_config: The active terms of Eq. 7 and their options.
    """

    grayscale: ClassVar[bool]

    def __init__(
        self,
        config: ConfigDict,
        start: Networks | str | os.PathLike[str] | None = None,
        module: nn.Module | None = None,
        degrade: Degrade | None = None,
        platform: Platform | None = None,
    ) -> None:
        """Validates `config` and builds the networks and their optimizers.

        Args:
            config: The stage's config.
            start: Initial networks, or their workdir or model file. Overrides `init_from`.
            module: A `FogNetwork` that overrides `model.name`.
            degrade: Replaces Eq. 1 in training. Validation always uses Eq. 1.
            platform: The target platform. Defaults to that of JAX's default device.
        """
        super().__init__(config, platform)
        validate_ranges(config, FOG_RANGES | AUGMENTATION_RANGES)
        validate_ranges(
            config, {"model.rounds": (0, MAX_ROUNDS), "discriminator.width": (1, math.inf)}
        )
        source = start or config.init_from or None
        self._initial_networks = (
            load_networks(source, module) if isinstance(source, str | os.PathLike) else source
        )
        self.module = self._build_generator(module)
        self.discriminator = self._build_discriminator()
        validate_crop_size(config, self.module, 32)

        self.loss_config = losses.parse_loss_config(config, self.module.multiplier)
        self._grayscale_model = self._initial_networks.grey if self._initial_networks else None
        if self.loss_config.has_consistency_loss and not self._grayscale_model:
            raise UserError(
                f"init_from={config.init_from!r}: grey.safetensors not found next to the model. "
                "It is required when loss.multiplier or loss.structure is nonzero; set init_from "
                "to the complete workdir of a fog stage."
            )

        self._augmentation = AugmentationConfig.from_data_config(config.data)
        self._make_pair = make_pair_fn(config.fog, degrade)
        adam_config = ConfigDict(config.optimizer.to_dict())
        adam_config.update(name="adam", learning_rate=config.discriminator.learning_rate)
        self._optimizers = GanParams(
            Optimizer(config.optimizer, config.steps), Optimizer(adam_config, config.steps)
        )
        self.image_names = ("foggy", "restored", "clear", "multiplier", "uncertainty")
        if "structure" in self.loss_config.weights:
            self.image_names += ("structure",)

    def load_streams(self) -> Streams:
        """Returns the streams that the `data.*` fields select."""
        return load_fog_streams(self.config)

    def load_frozen(self) -> FrozenNetworks:
        """Returns the grayscale network and DINO, where the active losses require them."""
        return self._build_frozen_networks(load_key_extractor)

    def load_start(self) -> GanParams | None:
        """Returns the parameters in `init_from`. Those of a missing discriminator are None."""
        if self._initial_networks is None:
            return None
        model, _, discriminator = self._initial_networks
        return GanParams(model.params, discriminator.params if discriminator else None)

    def init(self, key: jax.Array, start: GanParams | None) -> FogState:
        """Returns the initial state. Submodules that `start` lacks are randomly initialized."""
        generator_key, discriminator_key = jax.random.split(key)
        start, crop_size = start or GanParams(None, None), self.config.data.crop
        params = GanParams(
            _init_submodules(self.module, generator_key, crop_size, start.generator),
            _init_submodules(self.discriminator, discriminator_key, crop_size, start.discriminator),
        )
        opt_states = GanParams(
            self._optimizers.generator.init(params.generator),
            self._optimizers.discriminator.init(params.discriminator),
        )
        return FogState(params, opt_states)

    def compute_losses(
        self, params: GanParams, frozen: FrozenNetworks, examples: Examples
    ) -> Metrics:
        """Returns the unweighted active terms of Eq. 7, and the loss of the `discriminator`.

        Each is a scalar, averaged over the first prediction and those of the feedback rounds.
        """
        weights = self.loss_config.weights
        foggy = interleave_batches(examples.foggy)
        outputs = _apply_fog_network(self.module, params.generator, foggy)

        clear = self.module.convert_color_space(interleave_batches(examples.clear))
        paired_outputs = jax.tree.map(examples.select_paired, outputs)
        restored = interleave_batches([image for image, _ in paired_outputs.predictions])
        theta = interleave_batches([theta for _, theta in paired_outputs.predictions])
        targets = interleave_batches([clear] * len(outputs.predictions))

        terms = {}
        if "mse" in weights:
            terms["mse"] = losses.mse_loss(restored, targets)
        if "uncertainty" in weights:
            terms["uncertainty"] = losses.uncertainty_loss(restored, targets, theta)
        if self.loss_config.consistency_on_real:
            terms |= self._compute_consistency_losses(frozen, foggy, outputs)
        else:
            paired_foggy = examples.select_paired(foggy)
            terms |= self._compute_consistency_losses(frozen, paired_foggy, paired_outputs)
        if "adversarial" in weights:
            real = interleave_batches(examples.clear + examples.unrelated)
            fake = interleave_batches([image for image, _ in outputs.predictions])
            terms |= self._compute_adversarial_losses(params.discriminator, real, fake)
        return terms

    def step(
        self, state: FogState, frozen: FrozenNetworks, batch: Batch, key: jax.Array, step: jax.Array
    ) -> tuple[FogState, Metrics]:
        """Augments the batch, synthesizes fog, and updates both networks simultaneously."""

        def compute_objective(params: GanParams, examples: Examples) -> tuple[jax.Array, Metrics]:
            # Gathering inside the differentiated function keeps the gradients sharded under FSDP.
            terms = self.compute_losses(all_gather_params(params), frozen, examples)
            loss = losses.sum_weighted_losses(terms, self.loss_config.weights)
            return loss + terms.get("discriminator", 0), {"loss": loss, **terms}

        def compute_grads(inputs: tuple[Batch, jax.Array, jax.Array]) -> tuple[GanParams, Metrics]:
            microbatch, augmentation_keys, synthesis_keys = inputs
            images = augment_batch(augmentation_keys, unpack_batch(microbatch), self._augmentation)
            examples = assemble_examples(synthesis_keys, images, self._make_pair)
            return jax.grad(compute_objective, has_aux=True)(state.params, examples)

        # Keys are per example, so the samples do not depend on `accumulate` or the device count.
        augmentation_keys, synthesis_keys = jax.random.split(key, (2, self.config.batch_size))
        grads, metrics = average_over_microbatches(
            compute_grads, (batch, augmentation_keys, synthesis_keys), self.config.accumulate
        )
        updates = [
            optimizer.update(params, opt_state, network_grads, step)
            for optimizer, params, opt_state, network_grads in zip(
                self._optimizers, state.params, state.opt_states, grads, strict=True
            )
        ]
        params, opt_states, (generator_metrics, discriminator_metrics) = zip(*updates, strict=True)
        metrics |= generator_metrics
        metrics["discriminator_grad_norm"] = discriminator_metrics["grad_norm"]
        return FogState(GanParams(*params), GanParams(*opt_states)), metrics

    def validate(
        self, state: FogState, frozen: FrozenNetworks, batch: Batch, keys: jax.Array
    ) -> Validation:
        """Returns the PSNR of the last prediction on unaugmented pairs, and `image_names`' rows."""
        examples = assemble_examples(keys, unpack_batch(batch), make_pair_fn(self.config.fog))
        outputs = _apply_fog_network(self.module, state.params.generator, examples.foggy[0])
        foggy = self.module.convert_color_space(examples.foggy[0])
        clear = self.module.convert_color_space(examples.clear[0])
        restored, theta = (
            jnp.clip(outputs.predictions[-1].image, 0, 1),
            outputs.predictions[-1].uncertainty,
        )
        crop_size = self.config.data.crop
        images = [foggy, restored, clear, visualize_features(outputs.multiplier, crop_size), theta]
        if frozen.key_extractor:
            images.append(visualize_structure(frozen.key_extractor(restored), crop_size))
        return Validation(compute_psnr_with_baselines(restored, foggy, clear), images)

    def export(self, state: FogState) -> dict[str, Model]:
        """Returns both trained networks and, from an RGB stage, the frozen grayscale network."""
        sizes = self.config.data.crop, self.config.data.photo_size
        networks = Networks(
            model=Model(self.module, state.params.generator, *sizes),
            grey=None if self.grayscale else self._grayscale_model,
            discriminator=Model(self.discriminator, state.params.discriminator, *sizes),
        )
        return {name: model for name, model in networks._asdict().items() if model}

    def get_grayscale_network(self) -> Partial | None:
        """Returns the frozen grayscale network as a pytree, or None if no loss requires it."""
        if not (self.loss_config.has_consistency_loss and self._grayscale_model):
            return None
        module = self.execution.configure_module(self._grayscale_model.module)
        return Partial(functools.partial(_apply_fog_network, module), self._grayscale_model.params)

    @classmethod
    def create_abstract(cls, config: ConfigDict, platform: Platform | None = None) -> Self:
        """Returns the stage for tracing. Without `init_from`, `model.name` is the architecture."""
        return cls(config, config.init_from or make_abstract_networks(config), platform=platform)

    def get_input_shapes(self) -> InputShapes:
        """Returns the shapes of the frozen networks and of a batch, without loading DINO."""
        frozen_shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype),
            self._build_frozen_networks(make_abstract_key_extractor),
        )
        return InputShapes(frozen_shapes, get_batch_shapes(self.config))

    @classmethod
    def make_preview(cls, config: ConfigDict, example_count: int = 8) -> dict[str, jax.Array]:
        """Returns J, t, A and I of Eq. 1 for `example_count` clear training images."""
        validate_ranges(config, FOG_RANGES)
        stream = load_fog_streams(config).train.get("synthetic")
        if stream is None:
            raise UserError(
                "preview shows synthetic fog, which is not applied to data.pairs; "
                "add --config.data.clear=DIRECTORY."
            )
        batch = make_batch_dataset({"synthetic": stream}, example_count, config.seed)[0]
        keys = jax.random.split(jax.random.key(config.seed), example_count)
        add_fog_to_batch = jax.vmap(functools.partial(add_fog, config=FogConfig(**config.fog)))
        sample = jax.jit(add_fog_to_batch)(keys, *split_color_and_depth(batch["synthetic"]))
        return {
            "clear": sample.target,
            "transmission": sample.transmission,
            "light": sample.atmospheric_light,
            "foggy": sample.image,
        }

    def _build_generator(self, custom_module: nn.Module | None) -> FogNetwork:
        if self._initial_networks:
            module = self._initial_networks.model.module
        else:
            module = custom_module or get_architecture(self.config.model.name)
        if not isinstance(module, FogNetwork):
            raise UserError(
                f"the module must be a FogNetwork, got {type(module).__name__}; set model.name "
                "to fog or fog_compact."
            )
        module = module.clone(
            grey=self.grayscale,
            multiplier=self.config.model.multiplier and module.multiplier,
            rounds=self.config.model.rounds,
        )
        return self.execution.configure_module(module)

    def _build_discriminator(self) -> nn.Module:
        if self._initial_networks and self._initial_networks.discriminator:
            return self.execution.configure_module(self._initial_networks.discriminator.module)
        return self.execution.configure_module(PatchGan(self.config.discriminator.width))

    def _build_frozen_networks(self, build_key_extractor: Callable[..., Partial]) -> FrozenNetworks:
        key_extractor = None
        if "structure" in self.loss_config.weights:
            key_extractor = build_key_extractor(self.config, self.execution)
        return FrozenNetworks(self.get_grayscale_network(), key_extractor)

    def _compute_consistency_losses(
        self, frozen: FrozenNetworks, foggy: jax.Array, outputs: FogOutputs
    ) -> Metrics:
        """Returns Eq. 2 and 3 between `outputs` and the grayscale network's outputs on `foggy`."""
        if frozen.grayscale_network is None:
            return {}
        grayscale_outputs = frozen.grayscale_network(foggy)
        reduction, terms = self.loss_config.consistency_reduction, {}
        if "multiplier" in self.loss_config.weights:
            terms["multiplier"] = losses.multiplier_consistency_loss(
                outputs.multiplier, grayscale_outputs.multiplier, reduction
            )
        if frozen.key_extractor:
            restored = [image for image, _ in outputs.predictions]
            grayscale_keys = frozen.key_extractor(grayscale_outputs.predictions[-1].image)
            terms["structure"] = losses.structure_consistency_loss(
                frozen.key_extractor(interleave_batches(restored)),
                interleave_batches([grayscale_keys] * len(restored)),
                reduction,
            )
        return terms

    def _compute_adversarial_losses(
        self, params: PyTree, real: jax.Array, fake: jax.Array
    ) -> Metrics:
        """Each loss treats the other network as constant, so one gradient of their sum suffices."""
        compute_logits = make_apply_fn(self.discriminator)
        generator_logits = compute_logits(jax.lax.stop_gradient(params), fake)
        real_logits = compute_logits(params, real)
        fake_logits = compute_logits(params, jax.lax.stop_gradient(fake))
        return {
            "adversarial": losses.generator_loss(generator_logits),
            "discriminator": losses.discriminator_loss(real_logits, fake_logits),
        }


class FogGray(FogStage):
    """Stage 1: trains the grayscale network."""

    grayscale = True
    usage_flags = _DATA_FLAGS


class FogRgb(FogStage):
    """Stage 2: trains the RGB network, with consistency losses against the grayscale network."""

    grayscale = False
    previous_stage = "fog_gray"
    usage_flags = f"--config.init_from=FOG_GRAY_WORKDIR {_DATA_FLAGS}"


class FogFeedback(FogStage):
    """Stage 3: trains the RGB network with `model.rounds` rounds of uncertainty feedback."""

    grayscale = False
    previous_stage = "fog_rgb"
    usage_flags = f"--config.init_from=FOG_RGB_WORKDIR {_DATA_FLAGS}"


def _init_submodules(
    module: nn.Module, key: jax.Array, crop_size: int, initial_params: PyTree | None
) -> PyTree:
    """Merges by submodule, because a stage may add one (feedback) or remove one (multiplier)."""
    random_params = init_params(module, key, crop_size)
    return {name: (initial_params or {}).get(name, value) for name, value in random_params.items()}


def _apply_fog_network(module: nn.Module, params: PyTree, images: jax.Array) -> FogOutputs:
    return module.apply({"params": params}, images, method="compute_outputs")  # type: ignore[return-value]
