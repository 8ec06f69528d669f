#!/usr/bin/env bash
# Trains on the NVIDIA GPUs of this machine, with one process for all of them.
#
#   launch/gpus.sh [--gpus 0,1,2,3] [--dry-run] -- --config=prior:paper TRAINING_FLAGS...

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
option=([gpus]="")
parse_arguments "$@"

# With JAX_PLATFORMS=cuda, a driver failure is an error instead of a fallback to the CPU.
exec_command env JAX_PLATFORMS=cuda ${option[gpus]:+"CUDA_VISIBLE_DEVICES=${option[gpus]}"} \
  python -m nighthaze_jax.main "${training_flags[@]}"
