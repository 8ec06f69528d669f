"""The contract between a training method and the training loop."""

import abc
from typing import Any, NamedTuple, Self

import jax
from ml_collections import ConfigDict

from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.loader import Batch, Stream
from nighthaze_jax.runtime.execution import ExecutionSettings
from nighthaze_jax.runtime.platforms import Platform, detect_platform
from nighthaze_jax.weights.model_file import Model

PyTree = Any
Metrics = dict[str, jax.Array]


class Streams(NamedTuple):
    """Training and validation streams by name. A batch has one array under each name."""

    train: dict[str, Stream]
    val: dict[str, Stream]


class Validation(NamedTuple):
    """The result of `Stage.validate`.

    Attributes:
        metrics: Arrays of shape [n], whose means are logged as `val/NAME`.
        images: The rows of the sample grid, each [n, h, w, 1 or 3] in [0, 1].
    """

    metrics: Metrics
    images: list[jax.Array]


class InputShapes(NamedTuple):
    """The `frozen` and `batch` arguments of `Stage.step`, as trees of `jax.ShapeDtypeStruct`."""

    frozen: PyTree
    batch: Batch


class Stage[State](abc.ABC):
    """A training method. The `load_*` methods do its I/O; `init`, `step` and `validate` are pure.

    Attributes:
        image_names: The captions of `Validation.images`. Rows without one are numbered.
        previous_stage: The stage that `init_from` must come from. If `train` runs that stage
            first, it passes the workdir to the constructor as `start`.
        usage_flags: The flags that train on the user's data, printed after a demo.
        execution: The execution settings for the target platform.
        compiler_options: XLA options for the step.
    """

    image_names: tuple[str, ...] = ()
    previous_stage = ""
    usage_flags = ""

    def __init__(self, config: ConfigDict, platform: Platform | None = None) -> None:
        """`platform` is the target to trace for. It defaults to that of JAX's default device."""
        self.config = config
        self.execution = ExecutionSettings(
            platform or detect_platform(), config.precision, config.remat
        )
        self.compiler_options: dict[str, Any] = {}

    @abc.abstractmethod
    def load_streams(self) -> Streams:
        """Returns the data streams. Every host calls it."""

    @abc.abstractmethod
    def load_frozen(self) -> PyTree:
        """Returns arrays that the step only reads. The primary host loads and broadcasts them."""

    @abc.abstractmethod
    def load_start(self) -> PyTree:
        """Returns initial parameters for `init`, or None. A resumed run does not call it."""

    @abc.abstractmethod
    def init(self, key: jax.Array, start: PyTree) -> State:
        """Returns the initial state, whose shapes must be the same when `start` is None."""

    @abc.abstractmethod
    def step(
        self, state: State, frozen: PyTree, batch: Batch, key: jax.Array, step: jax.Array
    ) -> tuple[State, Metrics]:
        """Applies one update.

        Args:
            state: The result of `init` or of the previous step.
            frozen: The result of `load_frozen`.
            batch: One array [batch_size, ...] per stream, after `prepare`.
            key: A random key derived from the seed and `step`.
            step: The number of earlier updates.

        Returns:
            The next state, and scalar metrics that include `loss`. The update is discarded unless
            all metrics whose names end in `loss` or `grad_norm` are finite.
        """

    @abc.abstractmethod
    def validate(self, state: State, frozen: PyTree, batch: Batch, keys: jax.Array) -> Validation:
        """Scores a batch. `keys` [batch_size] are per example, and the same in every run."""

    @abc.abstractmethod
    def export(self, state: State) -> dict[str, Model]:
        """Returns the models to write as `NAME.safetensors`. The run's result is named `model`."""

    def prepare(self, state: State, batch: Batch, step: int) -> Batch:
        """Adds arrays to this host's examples. To resume exactly, depend only on the arguments."""
        return batch

    def concerns(self, state: State) -> list[str]:
        """Returns warnings to print with a log line."""
        return []

    @classmethod
    def create_abstract(cls, config: ConfigDict, platform: Platform | None = None) -> Self:
        """Returns the stage for tracing alone, without requiring `init_from` or a download."""
        return cls(config, platform=platform)

    def get_input_shapes(self) -> InputShapes:
        """Returns the shapes that `nighthaze plan` traces the step with. It reads no data."""
        raise UserError(f"{type(self).__name__} does not implement get_input_shapes.")

    @classmethod
    def make_preview(cls, config: ConfigDict, example_count: int = 8) -> dict[str, jax.Array]:
        """Returns training samples by caption, each [example_count, h, w, 1 or 3] in [0, 1]."""
        raise UserError(f"stage {config.stage} has no preview; see samples/ in its workdir.")
