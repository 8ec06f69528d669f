import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_equal
from hypothesis import given
from hypothesis import strategies as st

from nighthaze_jax import Learners, gate

SCORES = st.floats(-1, 1, width=32, allow_subnormal=False).map(lambda score: round(score, 4))
SEEDS = st.integers(0, 2**32 - 1)
jitted_gate = jax.jit(gate)


def make_gate_inputs(seed):
    """Returns the old state, a new student and a new optimizer state."""
    rng = np.random.default_rng(seed)

    def sample_params():
        return {"kernel": rng.standard_normal((3, 4), "f"), "bias": rng.standard_normal(4, "f")}

    old = Learners(sample_params(), (np.array(5, np.int32), sample_params()), sample_params())
    return old, sample_params(), (np.array(6, np.int32), sample_params())


@given(SEEDS, SCORES, SCORES)
def test_gate_returns_old_state_when_score_does_not_increase(seed, score, other_score):
    old, student, opt_state = make_gate_inputs(seed)
    student["bias"][0] = np.nan
    new_score, old_score = sorted((score, other_score))
    new, accepted = jitted_gate(old, student, opt_state, old_score, new_score, 0.9)
    assert not accepted
    assert_trees_equal(new, old)


@given(SEEDS, SCORES, st.floats(0.5, 0.9999))
def test_gate_accepts_update_and_applies_ema_when_score_increases(seed, score, decay):
    old, student, opt_state = make_gate_inputs(seed)
    new, accepted = jitted_gate(old, student, opt_state, score, score + 1e-5, decay)
    assert accepted
    assert_trees_equal((new.student, new.opt_state), (student, opt_state))
    for name, old_teacher in old.teacher.items():
        ema = decay * old_teacher.astype(float) + (1 - decay) * student[name].astype(float)
        np.testing.assert_allclose(new.teacher[name], ema, atol=5e-7, rtol=0)


@pytest.mark.parametrize("scores", [(np.nan, 1.0), (0.0, np.nan), (np.nan, np.nan), (0.0, np.inf)])
def test_gate_rejects_non_finite_score(scores):
    old, student, opt_state = make_gate_inputs(0)
    new, accepted = jitted_gate(old, student, opt_state, *scores, 0.9, -np.inf)
    assert not accepted
    assert_trees_equal(new, old)


def test_gate_ema_matches_closed_form_with_bfloat16_student():
    student = jnp.full(4, 1.5, jnp.bfloat16)
    final_state = jax.lax.fori_loop(
        0,
        10_000,
        lambda _, state: gate(state, student, (), 0.0, 1.0, 0.9999)[0],
        Learners(student, (), jnp.ones(4)),
    )
    np.testing.assert_allclose(final_state.teacher, 1.5 - 0.5 * 0.9999**10_000, atol=1e-3)
