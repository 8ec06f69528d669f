"""The device mesh: batches are sharded over all devices, and large parameters over `fsdp`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from nighthaze_jax.errors import UserError
from nighthaze_jax.training.stage import PyTree

AnyMesh = Mesh | AbstractMesh

_AXES = ("data", "fsdp")
_AUTO = (AxisType.Auto,) * 2  # Under Explicit axes, a convolution with sharded weights raises.
_MIN_SHARDED_SIZE = 2**14  # For smaller arrays, an all-gather costs more than replication.
_MAX_DEFAULT_FSDP_SIZE = 8  # The GPUs of one machine, or two TPU hosts' chips.


def get_mesh_shape(config: ConfigDict, device_count: int) -> tuple[int, int]:
    """Returns the sizes of the `data` and `fsdp` axes, and checks that the batch is divisible."""
    fsdp = config.mesh.fsdp or math.gcd(device_count, _MAX_DEFAULT_FSDP_SIZE)
    if device_count % fsdp:
        raise UserError(f"mesh.fsdp is {fsdp}; use a divisor of the {device_count} devices.")
    if config.batch_size % (batch_multiple := device_count * config.accumulate):
        raise UserError(
            f"batch_size {config.batch_size} cannot be divided among {device_count} devices x "
            f"{config.accumulate} accumulation steps; use a multiple of {batch_multiple}, such as "
            f"--config.batch_size={-(-config.batch_size // batch_multiple) * batch_multiple}."
        )
    return device_count // fsdp, fsdp


def make_mesh(config: ConfigDict, devices: Sequence[Any] | None = None) -> Mesh:
    """Returns the config's mesh over `devices`, by default over all of them."""
    devices = devices or jax.devices()
    return Mesh(create_device_grid(devices, *get_mesh_shape(config, len(devices))), _AXES, _AUTO)


def make_abstract_mesh(config: ConfigDict, device_count: int) -> AbstractMesh:
    """Returns the config's mesh without devices, for tracing and lowering."""
    return AbstractMesh(get_mesh_shape(config, device_count), _AXES, _AUTO)


def create_device_grid(devices: Sequence[Any], data: int, fsdp: int) -> np.ndarray:
    """Returns `devices` as an array [data, fsdp].

    Links between slices are slow, so they carry the `data` axis before the `fsdp` axis.
    """
    slice_count = len({getattr(device, "slice_index", 0) for device in devices})
    if slice_count == 1:
        return mesh_utils.create_device_mesh((data, fsdp), devices, allow_split_physical_axes=True)
    dcn_shape = math.gcd(slice_count, data), slice_count // math.gcd(slice_count, data)
    ici_shape = data // dcn_shape[0], fsdp // dcn_shape[1]
    return mesh_utils.create_hybrid_device_mesh(
        ici_shape, dcn_shape, devices, allow_split_physical_axes=True
    )


def get_batch_sharding(mesh: AnyMesh) -> NamedSharding:
    """Returns the sharding that splits axis 0 over all devices."""
    return NamedSharding(mesh, PartitionSpec(_AXES))


def get_replicated_sharding(mesh: AnyMesh) -> NamedSharding:
    """Returns the sharding that copies an array to every device."""
    return NamedSharding(mesh, PartitionSpec())


def infer_fsdp_shardings(mesh: AnyMesh, shapes: PyTree) -> PyTree:
    """Returns a sharding per leaf, which splits a large one along its largest divisible axis."""
    fsdp = mesh.shape["fsdp"]

    def infer_sharding(leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        divisible = [size for size in leaf.shape if size % fsdp == 0]
        if fsdp == 1 or leaf.size < _MIN_SHARDED_SIZE or not divisible:
            return get_replicated_sharding(mesh)
        axis = leaf.shape.index(max(divisible))
        return NamedSharding(mesh, PartitionSpec(*[None] * axis, "fsdp"))

    return jax.tree.map(infer_sharding, shapes)


def all_gather_params(params: PyTree) -> PyTree:
    """Constrains `params` to be replicated. Call it inside the function that is differentiated.

    The constraint then also applies to the gradients. Without it, the compiler shards a
    convolution by channel, and exchanges its activations between devices.
    """

    def gather_leaf(leaf: jax.Array) -> jax.Array:
        mesh = jax.typeof(leaf).sharding.mesh
        return (
            leaf
            if mesh.size <= 1
            else jax.lax.with_sharding_constraint(leaf, get_replicated_sharding(mesh))
        )

    return jax.tree.map(gather_leaf, params)


def get_local_batch_indices(batch_sharding: NamedSharding, batch_size: int) -> list[int]:
    """Returns the sorted indices in [0, batch_size) that are assigned to this host's devices."""
    device_slices = batch_sharding.addressable_devices_indices_map((batch_size,)).values()
    return sorted(
        batch_index
        for index in device_slices
        if index
        for batch_index in range(batch_size)[index[0]]
    )


def make_global_batch(batch_sharding: NamedSharding, batch: PyTree) -> PyTree:
    """Returns global arrays [batch_size, ...], given this host's examples in `batch`."""
    return jax.tree.map(
        lambda local_array: jax.make_array_from_process_local_data(batch_sharding, local_array),
        batch,
    )


def shard_tree(tree: PyTree, shardings: PyTree) -> PyTree:
    """Shards arrays that every host has. Unlike `device_put`, it does not communicate."""

    def shard_leaf(leaf_sharding: NamedSharding, leaf: Any) -> jax.Array:
        return jax.make_array_from_process_local_data(
            leaf_sharding, np.asarray(leaf), np.shape(leaf)
        )

    return jax.tree.map(shard_leaf, jax.tree.broadcast(shardings, tree), tree)


def get_mesh(tree: PyTree) -> Mesh:
    """Returns the mesh of a tree's first leaf."""
    return jax.tree.leaves(tree)[0].sharding.mesh


def replicate_on_local_devices(tree: PyTree) -> PyTree:
    """Returns a copy of `tree`, replicated on a mesh of this host's devices. It is collective."""
    mesh = get_mesh(tree)
    local_mesh = Mesh(np.array(mesh.local_devices)[:, None], _AXES, _AUTO)

    def select_local_shards(leaf: jax.Array) -> jax.Array:
        copies = [shard.data for shard in leaf.addressable_shards]
        return jax.make_array_from_single_device_arrays(
            leaf.shape, get_replicated_sharding(local_mesh), copies
        )

    return jax.tree.map(
        select_local_shards, jax.jit(_copy_tree, out_shardings=get_replicated_sharding(mesh))(tree)
    )


def _copy_tree(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, tree)
