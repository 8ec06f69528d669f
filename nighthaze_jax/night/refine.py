"""Self-refinement: a student learns from a teacher's pseudo labels of real hazy images."""

import dataclasses
import functools
import math
import os
from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from nighthaze_jax.config.loading import load_config
from nighthaze_jax.config.validation import validate_ranges
from nighthaze_jax.inference.tiling import TileLayout
from nighthaze_jax.input_pipeline.loader import Batch, Stream, make_center_crop
from nighthaze_jax.metrics.full_reference import compute_psnr_with_baselines
from nighthaze_jax.models.architectures import (
    get_architecture,
    get_param_shapes,
    init_params,
    make_apply_fn,
)
from nighthaze_jax.night.augmentation import (
    AUGMENTATION_RANGES,
    AugmentationConfig,
    Degrade,
    make_degrade_fn,
)
from nighthaze_jax.night.gate import Learners, gate
from nighthaze_jax.night.gate_metrics import GateMetric, get_abstract_gate_metric, load_gate_metric
from nighthaze_jax.night.hazy_scenes import HazyScenes
from nighthaze_jax.night.light_maps import LARGEST_BANK_SHAPE, load_light_maps
from nighthaze_jax.night.pseudo_labels import LabelCache, compute_pseudo_label
from nighthaze_jax.runtime.execution import ExecutionSettings
from nighthaze_jax.runtime.platforms import Platform
from nighthaze_jax.training.datasets import load_train_and_val
from nighthaze_jax.training.optimizer import Optimizer, average_over_microbatches
from nighthaze_jax.training.sharding import get_batch_sharding, get_mesh, replicate_on_local_devices
from nighthaze_jax.training.stage import InputShapes, Metrics, PyTree, Stage, Streams, Validation
from nighthaze_jax.weights.model_file import Model, load_model

# With the paper's decay, the teacher moves at most 5% toward the student between two snapshots.
_SNAPSHOTS_PER_RUN = 20
_CONFIG_RANGES = {
    **dict.fromkeys(("labels.stride", "teacher.at_steps", "gate.patience"), (1, math.inf)),
    **dict.fromkeys(("labels.refresh_every", "labels.max_variance"), (0, math.inf)),
    "labels.margin": (1, 1024),
    "teacher.decay": (0, 1),
}


class RefineState(NamedTuple):
    """The checkpointed state of refinement."""

    learners: Learners
    snapshot: PyTree  # The teacher's parameters at the last refresh, which produce the labels.
    rejected_in_a_row: jax.Array  # The number of consecutive rejected updates.


class FrozenInputs(NamedTuple):
    """The bank of light maps and the gate's metric."""

    light_maps: PyTree
    metric: GateMetric


class Crops(NamedTuple):
    """Aligned training crops, each [n, window, window, 3]. The mask has one channel."""

    hazy: jax.Array
    label: jax.Array
    confident: jax.Array
    degraded: jax.Array  # The student's input: `hazy` after the augmentation.


class Refine(Stage[RefineState]):
    """The second stage of NightHaze, which trains on real hazy night images.

    Args:
        config: A config with the fields of `configs/refine.py`.
        start: The prior model or its path. It defaults to `config.init_from`.
        module: The custom network of the prior model, if it has one.
        degrade: A custom augmentation that replaces Eq. 1.
        metric: A custom metric that replaces `config.gate.metric`.
        platform: The target to trace for. It defaults to that of JAX's default device.

    Attributes:
        decay: The teacher's EMA decay per accepted step.
        refresh_every: The number of steps between two snapshots of the teacher.
        image_size: The side in pixels of the square images that are labeled.
    """

    previous_stage = "prior"
    usage_flags = "--config.init_from=PRIOR_WORKDIR --config.data.hazy=HAZY_NIGHT_IMAGES"
    image_names = ("input", "label", "mask", "student")

    def __init__(
        self,
        config: ConfigDict,
        start: Model | str | os.PathLike[str] | None = None,
        module: nn.Module | None = None,
        degrade: Degrade | None = None,
        metric: GateMetric | None = None,
        platform: Platform | None = None,
    ) -> None:
        super().__init__(config, platform)
        validate_ranges(config, _CONFIG_RANGES | AUGMENTATION_RANGES)
        if not isinstance(start, Model):
            start = load_model(start or config.init_from, module)
        self.prior, self._custom_metric = start, metric
        configured_module = self.execution.configure_module(start.module)
        self.predict = make_apply_fn(configured_module)
        self.compiler_options = self.execution.get_compiler_options(configured_module)
        self.degrade = degrade or make_degrade_fn(AugmentationConfig(**config.augment))
        self.optimizer = Optimizer(config.optimizer, config.steps)
        # The total decay, `decay ** steps`, is the same for every run length.
        self.decay = config.teacher.decay ** (config.teacher.at_steps / config.steps)
        default_interval = math.ceil(config.steps / _SNAPSHOTS_PER_RUN)
        self.refresh_every = config.labels.refresh_every or default_interval
        self.image_size = start.window + config.labels.margin
        self._label_cache = self._create_label_cache()

    def load_streams(self) -> Streams:
        """Returns center crops of `data.hazy`. A fixed crop makes an image's label cacheable."""
        config, size = self.config, self.image_size
        train, val = load_train_and_val(
            config, "hazy", size, lambda: (HazyScenes(16, size, 2), HazyScenes(8, size, 3))
        )
        transform = make_center_crop(size)
        return Streams({"hazy": Stream(train, transform)}, {"hazy": Stream(val, transform)})

    def load_frozen(self) -> FrozenInputs:
        """Returns the bank of light maps and the gate's metric."""
        metric = load_gate_metric(self.config.gate, self._custom_metric)
        light_maps = load_light_maps(self.config.data.light_maps, self.config.data.hazy)
        return FrozenInputs(light_maps, metric)

    def load_start(self) -> PyTree:
        """Returns the parameters of the prior model."""
        return self.prior.params

    def init(self, key: jax.Array, start: PyTree) -> RefineState:
        """Returns a state whose student, teacher and snapshot all equal `start`."""
        params = start or init_params(self.prior.module, key, self.prior.window)
        learners = Learners(params, self.optimizer.init(params), params)
        return RefineState(learners, params, jnp.zeros((), jnp.int32))

    def prepare(self, state: RefineState, batch: Batch, step: int) -> Batch:
        """Adds the snapshot's pseudo labels as `label`, and their masks as `confident`."""
        # Cache misses differ between hosts, so each labels its examples with an unsharded snapshot.
        get_snapshot = functools.partial(replicate_on_local_devices, state.snapshot)
        snapshot_index = step // self.refresh_every
        labels = self._label_cache.get_labels(batch["hazy"], get_snapshot, snapshot_index)
        return {**batch, "label": labels.image, "confident": labels.confident}

    def compute_loss(self, params: PyTree, crops: Crops) -> jax.Array:
        """Returns Eq. 2: the mean of the masked L1 error between the output and the label."""
        error = jnp.abs(self.predict(params, crops.degraded) - crops.label)
        return (error * crops.confident).mean()

    def step(
        self,
        state: RefineState,
        frozen: FrozenInputs,
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
    ) -> tuple[RefineState, Metrics]:
        """Updates the student on Eq. 2, then accepts or rejects the update by Eq. 3."""
        config, old = self.config, state.learners
        crops = self._sample_crops(frozen, batch, jax.random.split(key, len(batch["hazy"])))
        loss_and_grad_fn = functools.partial(jax.value_and_grad(self.compute_loss), old.student)
        loss, grads = average_over_microbatches(loss_and_grad_fn, crops, config.accumulate)
        student, opt_state, metrics = self.optimizer.update(old.student, old.opt_state, grads, step)

        if config.gate.enabled:
            old_score = self._compute_score(old.student, crops.hazy, frozen.metric)
            new_score = self._compute_score(student, crops.hazy, frozen.metric)
            metrics |= {"score_old": old_score, "score_new": new_score}
            new, accepted = gate(
                old, student, opt_state, old_score, new_score, self.decay, config.gate.threshold
            )
        else:
            new, accepted = gate(
                old, student, opt_state, old_score=0.0, new_score=1.0, decay=self.decay
            )

        # Without the barrier, XLA may compute the EMA again for the snapshot, rounding differently.
        new = new._replace(teacher=jax.lax.optimization_barrier(new.teacher))
        is_refresh_step = (step + 1) % self.refresh_every == 0
        snapshot = optax.tree.where(is_refresh_step, new.teacher, state.snapshot)
        rejection_count = jnp.where(accepted, 0, state.rejected_in_a_row + 1)
        metrics |= {"loss": loss, "accepted": accepted, "confident": crops.confident.mean()}
        return RefineState(new, snapshot, rejection_count), metrics

    def sample_crop_offset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns one example's random (top, left) offset [2], and the key of its augmentation."""
        offset_key, degrade_key = jax.random.split(key)
        return jax.random.randint(offset_key, (2,), 0, self.config.labels.margin + 1), degrade_key

    def validate(
        self, state: RefineState, frozen: FrozenInputs, batch: Batch, keys: jax.Array
    ) -> Validation:
        """Returns PSNR against the labels, and the scores of the input, student and teacher."""
        crops, (student, _, teacher) = self._sample_crops(frozen, batch, keys), state.learners
        dehazed = self._predict_float32(student, crops.hazy)
        label = jnp.clip(crops.label, 0, 1)
        restored = self._predict_float32(student, crops.degraded)
        metrics = compute_psnr_with_baselines(restored, crops.degraded, label) | {
            "score_input": frozen.metric(crops.hazy),
            "score_student": frozen.metric(dehazed),
            "score_teacher": frozen.metric(self._predict_float32(teacher, crops.hazy)),
        }
        mask = crops.confident.astype(jnp.float32)
        return Validation(metrics, [crops.hazy, label, mask, dehazed])

    def export(self, state: RefineState) -> dict[str, Model]:
        """Returns the teacher as `model`, and the student as `student`."""
        return {
            "model": dataclasses.replace(self.prior, params=state.learners.teacher),
            "student": dataclasses.replace(self.prior, params=state.learners.student),
        }

    def concerns(self, state: RefineState) -> list[str]:
        """Returns a warning after `gate.patience` consecutive rejections."""
        rejection_count = int(state.rejected_in_a_row)
        if rejection_count < min(self.config.gate.patience, self.config.steps):
            return []
        return [
            f"The gate has rejected the last {rejection_count} steps, so the model is unchanged. "
            "Stop the run, or lower optimizer.learning_rate or gate.threshold in a new --workdir."
        ]

    @classmethod
    def create_abstract(cls, config: ConfigDict, platform: Platform | None = None) -> Self:
        """Returns the stage for tracing, with the model of `init_from` or else `prior:VARIANT`."""
        if config.init_from:
            return cls(config, platform=platform)
        prior = load_config(f"prior:{config.variant}")
        module, window = get_architecture(prior.model.name), prior.data.crop
        model = Model(module, get_param_shapes(module, window), window, prior.data.photo_size)
        return cls(config, model, platform=platform)

    def get_input_shapes(self) -> InputShapes:
        """Returns the shapes of the frozen inputs and of a batch with its pseudo labels."""
        shape = self.config.batch_size, self.image_size, self.image_size
        batch = {
            "hazy": jax.ShapeDtypeStruct((*shape, 3), jnp.uint8),
            "label": jax.ShapeDtypeStruct((*shape, 3), jnp.float32),
            "confident": jax.ShapeDtypeStruct((*shape, 1), bool),
        }
        metric = get_abstract_gate_metric(self.config.gate)
        return InputShapes(FrozenInputs(LARGEST_BANK_SHAPE, metric), batch)

    def _sample_crops(self, frozen: FrozenInputs, batch: Batch, keys: jax.Array) -> Crops:
        def crop_example(key: jax.Array, example: Batch) -> Crops:
            (top, left), degrade_key = self.sample_crop_offset(key)
            window = jax.ds(top, self.prior.window), jax.ds(left, self.prior.window)
            hazy = example["hazy"][window] / 255
            degraded = self.degrade(degrade_key, hazy, frozen.light_maps)
            return Crops(hazy, example["label"][window], example["confident"][window], degraded)

        # Without the barrier, XLA recomputes the augmentation in each fusion that reads it.
        return jax.lax.optimization_barrier(jax.vmap(crop_example)(keys, batch))

    def _compute_score(self, params: PyTree, hazy: jax.Array, metric: GateMetric) -> jax.Array:
        """Returns the mean of `metric` over the outputs for `hazy` [n, window, window, 3]."""

        def score_microbatch(images: jax.Array) -> jax.Array:
            with jax.default_matmul_precision("highest"):
                return metric(self._predict_float32(params, images)).mean(dtype=jnp.float32)

        return average_over_microbatches(score_microbatch, hazy, self.config.accumulate)

    def _predict_float32(self, params: PyTree, images: jax.Array) -> jax.Array:
        # One update changes the output by less than the rounding error of bfloat16.
        execution = ExecutionSettings(self.execution.platform, "float32")
        predict = make_apply_fn(execution.configure_module(self.prior.module))
        return jnp.clip(execution.with_matmul_precision(predict)(params, images), 0, 1)

    def _create_label_cache(self) -> LabelCache:
        layout = TileLayout(self.prior.window, self.config.labels.stride, feather=False)
        # A batch is one row of windows on a CPU, and a third of the rows on an accelerator.
        row_count, device_count = len(layout.get_starts(self.image_size)), jax.local_device_count()
        rows_per_batch = math.ceil(row_count / 3) if self.execution.platform.is_accelerator else 1
        batch_size = math.ceil(rows_per_batch * row_count / device_count) * device_count
        jitted_predict = jax.jit(
            self.execution.with_matmul_precision(self.predict),
            compiler_options=self.compiler_options,
        )

        def predict_windows(snapshot: PyTree, windows: PyTree) -> jax.Array:
            sharding = get_batch_sharding(get_mesh(snapshot))
            return jitted_predict(snapshot, jax.device_put(windows, sharding))

        compute_label = functools.partial(
            compute_pseudo_label,
            layout=layout,
            max_variance=self.config.labels.max_variance,
            batch_size=batch_size,
        )
        return LabelCache(predict_windows, compute_label, int(self.config.loader.cache_gb * 2**30))
