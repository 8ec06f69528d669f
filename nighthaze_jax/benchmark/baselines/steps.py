"""The training steps of the prior and refinement stages in PyTorch."""

import copy
import itertools
import math

import numpy as np
import torch
from torch import Tensor, nn

from nighthaze_jax.benchmark.baselines import augmentation, vit
from nighthaze_jax.benchmark.baselines.augmentation import BatchedParams
from nighthaze_jax.benchmark.baselines.clip_iqa import ClipIqa
from nighthaze_jax.benchmark.baselines.torch_mode import TorchMode
from nighthaze_jax.metrics.clip_iqa import ClipIqaParams
from nighthaze_jax.models.mae import Mae
from nighthaze_jax.night.augmentation import AugmentationConfig
from nighthaze_jax.night.prior import Prior
from nighthaze_jax.night.refine import Refine
from nighthaze_jax.weights.model_file import Model

# A larger float32 microbatch of ViT-L does not fit in GPU memory beside the other systems.
_FLOAT32_MICROBATCH_SIZE = 32


class TorchTrainer:
    """A ViT, Eq. 1 and Adam in PyTorch, configured like the JAX `stage`."""

    def __init__(
        self, stage: Prior | Refine, initial_model: Model, light_maps: np.ndarray, mode: TorchMode
    ) -> None:
        module, self.window = initial_model.module, initial_model.window
        assert isinstance(module, Mae)
        self.config, self.mode = stage.config, mode
        self.augmentation_config = AugmentationConfig(**stage.config.augment)
        self.light_maps = mode.to_tensor(light_maps)
        self.model = vit.convert_from_jax(module, initial_model.params, self.window, mode.tuned)
        self.params = _get_trainable_params(self.model.to(mode.device))
        self.optimizer = mode.make_adam(self.params, stage.config.optimizer)
        # Copied before compilation, which binds the compiled blocks to their instance.
        self.teacher = copy.deepcopy(self.model) if isinstance(stage, Refine) else self.model
        self.predict = mode.compile_model(self.model, vit.Block)
        self._sample_params = mode.compile_random(augmentation.sample_params)
        self._apply_degradation = mode.compile_function(augmentation.apply_degradation)

    def degrade_images(self, images: Tensor, fixed_params: BatchedParams | None) -> Tensor:
        """Applies Eq. 1 to `images` [n, 3, h, w], with `fixed_params` or else random values."""
        config = self.augmentation_config
        # Sampling always runs, so the checked steps compile everything that the timed steps use.
        params = self._sample_params(len(images), self.window, self.light_maps, config)
        if fixed_params:
            params = {name: fixed_params[name] for name in params}
        return self._apply_degradation(images, params, config.region_size)

    def apply_update(self) -> None:
        """Clips the accumulated gradients and takes one Adam step."""
        self.mode.clip_gradients(self.params, self.config.optimizer.clip_norm)
        self.optimizer.step()


class TorchPriorTrainer(TorchTrainer):
    """The equivalent of `Prior` with the L1 loss."""

    def run_step(
        self, pixels: np.ndarray, fixed_params: BatchedParams | None = None
    ) -> dict[str, Tensor]:
        """Trains on uint8 `pixels` [n, window, window, 3], and returns `loss`."""
        clear = self.mode.to_image_tensor(pixels) / 255
        degraded = self.degrade_images(clear, fixed_params)
        chunk_count = 1 if self.mode.tuned else math.ceil(len(clear) / _FLOAT32_MICROBATCH_SIZE)
        microbatches = zip(degraded.chunk(chunk_count), clear.chunk(chunk_count), strict=True)
        self.optimizer.zero_grad()
        loss = torch.zeros((), device=clear.device)
        for inputs, targets in microbatches:
            with self.mode.autocast():
                microbatch_loss = (self.predict(inputs) - targets).abs().sum() / clear.numel()
            microbatch_loss.backward()
            loss += microbatch_loss.detach()
        self.apply_update()
        return {"loss": loss}


class TorchRefineTrainer(TorchTrainer):
    """The equivalent of `Refine` with CLIP-IQA in the gate."""

    def __init__(
        self,
        stage: Refine,
        initial_model: Model,
        light_maps: np.ndarray,
        mode: TorchMode,
        clip_params: ClipIqaParams,
    ) -> None:
        super().__init__(stage, initial_model, light_maps, mode)
        self.decay = stage.decay
        self._predict_teacher = mode.compile_model(self.teacher, vit.Block)
        self._metric = mode.compile_function(mode.move_to_device(ClipIqa(clip_params)), frozen=True)
        self._state_backup: list[Tensor] = []
        self._labels_and_masks: tuple[Tensor, ...] = ()

    def run_step(
        self,
        pixels: np.ndarray,
        relabel: bool,
        fixed_params: BatchedParams | None = None,
        offsets: list[list[int]] | None = None,
    ) -> dict[str, Tensor]:
        """Applies one gated update, and returns `loss`, `score_old` and `score_new`.

        Args:
            pixels: The hazy images, uint8 [n, image_size, image_size, 3].
            relabel: Whether to recompute the pseudo labels. The first call must.
            fixed_params: The random values of Eq. 1. They are sampled by default.
            offsets: The (top, left) crop offset of each image. They are sampled by default.
        """
        images = self.mode.to_image_tensor(pixels) / 255
        if relabel:
            self._labels_and_masks = self._compute_pseudo_labels(images)
        offsets = offsets or torch.randint(self.config.labels.margin + 1, (len(images), 2)).tolist()
        hazy, label, confident = (
            torch.stack([self._crop_window(x, *at) for x, at in zip(batch, offsets, strict=True)])
            for batch in (images, *self._labels_and_masks)
        )
        degraded = self.degrade_images(hazy, fixed_params)
        with self.mode.autocast():
            error = (self.predict(degraded) - label).abs()
        loss = (error * confident).mean()

        old_score = self._compute_score(hazy)
        with torch.no_grad():
            state = self._get_student_state()
            self._state_backup = self._state_backup or [torch.empty_like(x) for x in state]
            torch._foreach_copy_(self._state_backup, state)
        self.optimizer.zero_grad()
        loss.backward()
        self.apply_update()
        new_score = self._compute_score(hazy)
        with torch.no_grad():
            if new_score - old_score > self.config.gate.threshold:
                teacher_params = _get_trainable_params(self.teacher)
                torch._foreach_lerp_(teacher_params, self.params, 1 - self.decay)
            else:
                torch._foreach_copy_(self._get_student_state(), self._state_backup)
        return {"loss": loss.detach(), "score_old": old_score, "score_new": new_score}

    def _get_student_state(self) -> list[Tensor]:
        """Returns the tensors that a rejection restores: the parameters and Adam's state."""
        for param in self.params:
            if param not in self.optimizer.state:  # Adam creates its state lazily, in `step`.
                self.optimizer.state[param] = {
                    "step": torch.zeros((), device=param.device if self.mode.tuned else "cpu"),
                    "exp_avg": torch.zeros_like(param),
                    "exp_avg_sq": torch.zeros_like(param),
                }
        adam_state = (x for state in self.optimizer.state.values() for x in state.values())
        return [*self.params, *adam_state]

    @torch.no_grad()
    def _compute_score(self, hazy: Tensor) -> Tensor:
        return self._metric(self.predict(hazy).clamp(0, 1)).mean()

    @torch.no_grad()
    def _compute_pseudo_labels(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the labels [n, 3, h, w] and their confidence masks [n, 1, h, w]."""
        config = self.config.labels
        starts = range(0, config.margin + 1, config.stride)
        offsets = list(itertools.product(starts, starts))
        batch_size = len(starts) if self.mode.device == "cpu" else len(offsets)
        offset_batches = itertools.batched(offsets, batch_size, strict=True)
        sums, squared_sums, counts = (torch.zeros_like(images) for _ in range(3))
        for index, batch_offsets in itertools.product(range(len(images)), offset_batches):
            windows = [self._crop_window(images[index], *offset) for offset in batch_offsets]
            with self.mode.autocast():
                outputs = self._predict_teacher(torch.stack(windows))
            for offset, output in zip(batch_offsets, outputs, strict=True):
                self._crop_window(sums[index], *offset).add_(output)
                self._crop_window(squared_sums[index], *offset).addcmul_(output, output)
                self._crop_window(counts[index], *offset).add_(1)
        mean = sums / counts
        variance = ((squared_sums / counts - mean**2) / self.model.std**2).mean(1, keepdim=True)
        return mean, (variance < config.max_variance) & (counts[:, :1] > 1)

    def _crop_window(self, image: Tensor, top: int, left: int) -> Tensor:
        return image[:, top : top + self.window, left : left + self.window]


def _get_trainable_params(model: nn.Module) -> list[Tensor]:
    return [param for param in model.parameters() if param.requires_grad]
