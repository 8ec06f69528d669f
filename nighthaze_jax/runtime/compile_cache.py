"""JAX's persistent compilation cache."""

import jax
import platformdirs


def enable_compile_cache() -> None:
    """Caches compiled programs in the user's cache directory, unless JAX has one configured."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        directory = platformdirs.user_cache_path("nighthaze_jax") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
