#!/usr/bin/env bash
# Trains under Slurm, with one task per GPU. Inside an allocation it starts a job step; otherwise
# it submits a job. This checkout, the active environment and the workdir must be on a shared disk.
# SIGTERM or Ctrl-C saves a checkpoint and exits. A second Ctrl-C kills the tasks.
#
#   launch/slurm.sh [--nodes 1] [--gpus-per-node 8] [--cpus-per-gpu 8] [--time 24:00:00]
#       [--partition NAME] [--account NAME] [--dry-run] -- --config=prior:pod TRAINING_FLAGS...
#
# To train on CPUs, pass --gpus-per-node 0 [--tasks-per-node 1]. --cpus-per-gpu is then per task.

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
option=([nodes]=1 [gpus-per-node]=8 [tasks-per-node]="" [cpus-per-gpu]=8)
option+=([time]=24:00:00 [partition]="" [account]="")
parse_arguments "$@"
require_integer gpus-per-node 0
gpu_count=${option[gpus-per-node]}
task_count=${option[tasks-per-node]:=$((gpu_count ? gpu_count : 1))}
require_integer tasks-per-node 1

resource_flags=(
  "--nodes=${option[nodes]}"
  "--ntasks-per-node=$task_count"
  "--cpus-per-task=${option[cpus-per-gpu]}"
)
platform=cpu
if ((gpu_count)); then
  ((task_count == gpu_count)) ||
    exit_with_error "--tasks-per-node ($task_count) must equal --gpus-per-node ($gpu_count)."
  # Each task must see all GPUs of its node: JAX selects one by SLURM_LOCALID.
  resource_flags+=("--gpus-per-node=$gpu_count")
  platform=cuda
fi
step_name=nighthaze-$$-$RANDOM
step_command=(
  srun "${resource_flags[@]}" "--job-name=$step_name" --kill-on-bad-exit=1
  env "JAX_PLATFORMS=$platform" python -m nighthaze_jax.main --distributed
  "--config.loader.threads=${option[cpus-per-gpu]}" "${training_flags[@]}"
)

# srun turns SIGTERM into SIGKILL for its tasks, so the signal is sent through scancel instead.
# Only this step is signaled: the allocation may have others, such as the user's shell.
stop_step() {
  local steps step_id
  trap 'kill -TERM "$srun_pid" 2>/dev/null || true' INT
  if ! steps=$(squeue --steps "--jobs=$SLURM_JOB_ID" --noheader "--format=%i %j"); then
    echo "warning: squeue failed, so the tasks were not signaled; send SIGTERM again." >&2
    return
  fi
  step_id=$(awk -v name="$step_name" '$2 == name { print $1 }' <<<"$steps")
  if [[ ! $step_id ]]; then
    kill -TERM "$srun_pid" 2>/dev/null || true # The step is still pending: nothing to save.
  elif scancel --signal=TERM "$step_id"; then # Fails if Slurm is already terminating the job.
    echo "Saving a checkpoint. Press Ctrl-C to kill the tasks instead." >&2 || true
  fi
}

run_step() {
  # Job control gives srun its own process group, which the terminal's Ctrl-C does not reach.
  set -m
  "${step_command[@]}" </dev/null &
  srun_pid=$!
  set +m
  trap stop_step INT TERM HUP
  # A trapped signal interrupts `wait`.
  while kill -0 "$srun_pid" 2>/dev/null; do wait "$srun_pid" || true; done
  wait "$srun_pid"
}

submit_job() {
  # sbatch passes --wrap to /bin/sh, which cannot parse Bash's $'...' quoting.
  local batch_command
  batch_command=$(quote_arguments exec "$(realpath "$0")" "$@" | sed "s/'/'\\\\''/g")
  # --signal sends SIGTERM to the tasks 300 seconds before the time limit.
  exec_command sbatch "${resource_flags[@]}" --job-name=nighthaze "--time=${option[time]}" \
    ${option[partition]:+"--partition=${option[partition]}"} \
    ${option[account]:+"--account=${option[account]}"} \
    --signal=TERM@300 --requeue --open-mode=append "--wrap=exec bash -c '$batch_command'"
}

# A dry run prints the job step's command too.
if [[ ! ${SLURM_JOB_ID:-} ]]; then submit_job "$@"; fi
if $dry_run; then run_command "${step_command[@]}"; else run_step; fi
