#!/usr/bin/env bash
# Checks one NVIDIA GPU. Each section has a time limit of ten minutes. Needs the dev extra.
#
#   correctness  cuDNN attention against float32, then 20 steps of every stage at the paper's size
#   benchmark    the benchmark's cases, then the prior's step under candidate compiler flags
#
#   launch/gpu_check.sh [--sections correctness,benchmark] [--output runs/gpu-check] [--offline]
#       [--dry-run]
#
# The stages train on procedural scenes. With --offline, they download no weights: the prior starts
# from scratch, contrast is the gate's metric, and a small random ViT replaces DINO.

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
option=([sections]="correctness,benchmark" [output]=runs/gpu-check [offline]=false)
parse_arguments "$@" -- none
[[ ${option[sections]} =~ ^(correctness|benchmark|correctness,benchmark)$ ]] ||
  exit_with_error "--sections must be correctness, benchmark or both, got '${option[sections]}'."
export JAX_PLATFORMS=cuda XLA_PYTHON_CLIENT_PREALLOCATE=false
output_directory=${option[output]}/$(date +%Y%m%d-%H%M%S) exit_status=0

# run_with_timeout SECONDS COMMAND...
run_with_timeout() {
  if ! run_command timeout --kill-after=10 "$@"; then
    echo "Failed or timed out: ${*:2}" >&2
    exit_status=1
  fi
}

# train_stage SECONDS STAGE PREVIOUS_STAGE OFFLINE_FLAG
train_stage() {
  local flags=(${3:+"--config.init_from=$output_directory/$3"})
  if ${option[offline]}; then flags+=(${4:+"$4"}); fi
  # `variant=demo` permits procedural scenes. All other fields keep the paper's values.
  run_with_timeout "$1" python -m nighthaze_jax.main "--config=$2:paper" --config.variant=demo \
    "--workdir=$output_directory/$2" --config.steps=20 --config.log_every=10 \
    --config.val_examples=16 "${flags[@]}"
}

check_correctness() {
  # An empty XLA_FLAGS overrides the test suite's default, which disables optimization.
  run_with_timeout 40 env XLA_FLAGS= python -m pytest -q -k cudnn \
    "$(dirname "$0")/../tests/ops/test_attention.py"
  train_stage 120 prior "" --config.model.pretrained=none
  train_stage 160 refine prior --config.gate.metric=contrast
  train_stage 70 fog_gray "" ""
  train_stage 95 fog_rgb fog_gray --config.structure.weights=random
  train_stage 115 fog_feedback fog_rgb --config.structure.weights=random
}

run_benchmarks() {
  run_with_timeout 390 nighthaze benchmark prior_step augmentation vit_inference compact_12mp \
    clipiqa refine_step fog_inference fog_rgb_step --json "$output_directory/cases.json"
  local candidate
  for candidate in enable_triton_gemm=false enable_command_buffer= autotune_level=0; do
    run_with_timeout 70 env "XLA_FLAGS=--xla_gpu_$candidate" nighthaze benchmark prior_step \
      --baselines none --json "$output_directory/${candidate%=*}.json"
  done
}

if [[ ${option[sections]} == *correctness* ]]; then check_correctness; fi
if [[ ${option[sections]} == *benchmark* ]]; then run_benchmarks; fi
exit $exit_status
