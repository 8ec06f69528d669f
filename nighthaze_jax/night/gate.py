"""The gate of NightHaze's Eq. 3: an update is accepted only if it raises the student's score."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Learners(NamedTuple):
    """The state that the gate updates or restores, as three pytrees of arrays.

    Attributes:
        student: The parameters that the optimizer updates.
        opt_state: The student's optimizer state.
        teacher: The EMA of the accepted students. It must be float32, because bfloat16 rounds an
            EMA step of 1e-4 to zero.
    """

    student: Any
    opt_state: Any
    teacher: Any


def gate(
    old: Learners,
    new_student: Any,
    new_opt_state: Any,
    old_score: jax.Array | float,
    new_score: jax.Array | float,
    decay: float,
    threshold: float = 0.0,
) -> tuple[Learners, jax.Array]:
    """Accepts an update if `new_score - old_score` is finite and exceeds `threshold`.

    Args:
        old: The state before the update.
        new_student: The student's parameters after the update.
        new_opt_state: The optimizer state after the update.
        old_score: The scalar score of `old.student`. Higher is better.
        new_score: The scalar score of `new_student`.
        decay: The EMA decay of the teacher.
        threshold: The score gain that an update must exceed.

    Returns:
        The next state, and a boolean scalar that is true if the update was accepted. After a
        rejection, the state is bitwise equal to `old`.
    """
    gain = jnp.subtract(new_score, old_score)
    accepted = jnp.isfinite(gain) & (gain > threshold)
    new_teacher = jax.tree.map(
        lambda teacher, student: teacher + (1 - decay) * (student - teacher),
        old.teacher,
        new_student,
    )
    new = Learners(new_student, new_opt_state, new_teacher)
    return jax.tree.map(lambda x, y: jnp.where(accepted, x, y), new, old), accepted
