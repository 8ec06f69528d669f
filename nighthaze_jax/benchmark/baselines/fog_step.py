"""The training step of `fog_rgb` and `fog_feedback` in PyTorch, with the default loss options."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nighthaze_jax.benchmark.baselines import fog_networks as networks
from nighthaze_jax.benchmark.baselines.torch_mode import TorchMode
from nighthaze_jax.fog.stage import FogStage, GanParams
from nighthaze_jax.models.dino import DinoKeys
from nighthaze_jax.models.patchgan import PatchGan
from nighthaze_jax.training.stage import PyTree
from nighthaze_jax.weights.model_file import Model


class TorchFogTrainer:
    """Trains PyTorch copies of a stage's networks on real pairs and unpaired foggy images."""

    def __init__(
        self,
        stage: FogStage,
        initial_params: GanParams,
        grayscale_model: Model,
        dino_model: Model,
        mode: TorchMode,
    ) -> None:
        assert isinstance(dino_model.module, DinoKeys)
        assert isinstance(stage.discriminator, PatchGan)
        self._config, self._mode = stage.config, mode
        self._generator = self._prepare_module(
            networks.FogNetwork(stage.module), initial_params.generator
        )
        self._discriminator = self._prepare_module(
            networks.PatchGan(stage.discriminator.width), initial_params.discriminator
        )
        self._grayscale_network = self._prepare_module(
            networks.FogNetwork(stage.module.clone(grey=True, rounds=0)), grayscale_model.params
        ).requires_grad_(False)
        self._key_extractor = self._prepare_module(
            networks.KeyExtractor(dino_model.module, dino_model.window, mode.tuned),
            dino_model.params,
        ).requires_grad_(False)
        self._parameter_groups: list[list[Tensor]] = [
            list(module.parameters()) for module in (self._generator, self._discriminator)
        ]
        self._optimizers = [
            mode.make_adam(parameters, self._config.optimizer)
            for parameters in self._parameter_groups
        ]

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, Tensor]:
        """Applies one update for uint8 `pairs` [n, h, w, 6] and `hazy` [n, h, w, 3]."""
        foggy, clear = (self._mode.to_image_tensor(batch["pairs"]) / 255).chunk(2, dim=1)
        foggy = torch.cat([foggy, self._mode.to_image_tensor(batch["hazy"]) / 255])
        for optimizer in self._optimizers:
            optimizer.zero_grad()

        self._discriminator.requires_grad_(False)
        with self._mode.autocast():
            generator_loss, fake = self._compute_generator_loss(foggy, clear)
        generator_loss.backward()

        self._discriminator.requires_grad_(True)
        with self._mode.autocast():
            discriminator_loss = self._compute_discriminator_loss(clear, fake)
        discriminator_loss.backward()

        for parameters, optimizer in zip(self._parameter_groups, self._optimizers, strict=True):
            self._mode.clip_gradients(parameters, self._config.optimizer.clip_norm)
            optimizer.step()
        return {"loss": generator_loss.detach(), "discriminator": discriminator_loss.detach()}

    def _prepare_module(self, module: nn.Module, params: PyTree) -> nn.Module:
        module = self._mode.move_to_device(networks.load_flax_params(module, params))
        return self._mode.compile_model(module, *networks.COMPILED_MODULE_TYPES)

    def _compute_generator_loss(self, foggy: Tensor, clear: Tensor) -> tuple[Tensor, Tensor]:
        """Returns Eq. 7 and the detached predictions. The first rows of `foggy` are paired."""
        multiplier, restored, thetas = self._generator(foggy, training=True)
        grayscale_multiplier, (grayscale_restored,), _ = self._grayscale_network(foggy)
        error = torch.stack(restored)[:, : len(clear)] - clear
        theta, fake = torch.stack(thetas)[:, : len(clear)], torch.cat(restored)
        similarity = _compute_self_similarity(self._key_extractor(fake))
        target_similarity = _compute_self_similarity(self._key_extractor(grayscale_restored))
        terms = {
            "mse": error.square().mean(),
            "uncertainty": (error.abs() / theta + theta.log1p()).mean(),
            "multiplier": _compute_mean_rms(multiplier - grayscale_multiplier),
            "structure": _compute_mean_rms(
                similarity - target_similarity.repeat(len(restored), 1, 1)
            ),
            "adversarial": functional.softplus(-self._discriminator(fake)).mean(),
        }
        weighted_terms = [self._config.loss[name] * term for name, term in terms.items()]
        return torch.stack(weighted_terms).sum(), fake.detach()

    def _compute_discriminator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        real_loss = functional.softplus(-self._discriminator(real)).mean()
        fake_loss = functional.softplus(self._discriminator(fake)).mean()
        return (real_loss + fake_loss) / 2


def _compute_self_similarity(keys: Tensor) -> Tensor:
    normalized = functional.normalize(keys, dim=-1)
    return normalized @ normalized.mT


def _compute_mean_rms(difference: Tensor) -> Tensor:
    return (difference.float().square().flatten(1).mean(1) + 1e-12).sqrt().mean()
