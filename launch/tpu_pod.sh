#!/usr/bin/env bash
# Trains this checkout on a TPU pod. It checks GCS access, queues for the pod, trains, queues again
# after each preemption, and deletes the pod at the end if it created it. Keep it running.
# SIGTERM or Ctrl-C saves a checkpoint and exits.
#
#   launch/tpu_pod.sh --name NAME --zone ZONE --type v5litepod-256 --runtime v2-alpha-tpuv5-lite
#       --workdir gs://BUCKET/RUN [--slices 1] [--spot] [--project ID] [--poll-seconds 30]
#       [--dry-run] -- --config=prior:pod TRAINING_FLAGS...

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
option=([name]="" [zone]="" [type]="" [runtime]="" [workdir]="" [project]="")
option+=([slices]=1 [spot]=false [poll-seconds]=30)
parse_arguments "$@"
require_options name zone type runtime workdir
require_integer slices 1
pod_name=${option[name]} workdir=${option[workdir]%/}
[[ $workdir == gs://?*/?* ]] ||
  exit_with_error "--workdir must have the form gs://BUCKET/RUN, got '$workdir'."
project_flags=(${option[project]:+"--project=${option[project]}"})
checkout=$(dirname "$0")/..
pod_created=false trial_passed=false active_job_id=""

call_tpu_api() {
  run_command gcloud compute tpus queued-resources "$@" "--zone=${option[zone]}" \
    "${project_flags[@]}"
}
call_storage_api() { run_command gcloud storage "$@" "${project_flags[@]}"; }
generate_id() { echo "$(date -u +%Y%m%d-%H%M%S)-$RANDOM$RANDOM"; }
format_worker_command() { quote_arguments bash tpu_worker.sh "$@"; }
wait_poll_interval() { sleep "${option[poll-seconds]}"; }

# Prints nothing if the pod does not exist. Unlike `describe`, `list` tells that from an API error.
get_pod_state() {
  call_tpu_api list "--filter=name~/$pod_name\$" "--format=value(state.state)" || echo UNKNOWN
}

is_pod_lost() { [[ ! $(get_pod_state) =~ ^(ACTIVE|UNKNOWN)$ ]]; }

create_pod() {
  local create_flags=("--node-id=$pod_name")
  ((option[slices] == 1)) ||
    create_flags=("--node-count=${option[slices]}" "--node-prefix=$pod_name")
  if ${option[spot]}; then create_flags+=(--spot); fi
  call_tpu_api create "$pod_name" "--accelerator-type=${option[type]}" \
    "--runtime-version=${option[runtime]}" "${create_flags[@]}"
  pod_created=true
}

wait_until_active() {
  if $dry_run; then create_pod && return; fi
  while true; do
    case $(get_pod_state) in
      ACTIVE) return ;;
      "") create_pod ;;
      SUSPENDED) call_tpu_api delete "$pod_name" --force --quiet ;;
      FAILED) exit_with_error "queued resource $pod_name is FAILED; see the Cloud console." ;;
      *) wait_poll_interval ;;
    esac
  done
}

# The state changes some time after the workers have stopped.
was_preempted() {
  for _ in 1 2 3 4; do
    wait_poll_interval
    if is_pod_lost; then return; fi
  done
  return 1
}

# run_on_node NODE_INDEX COMMAND. gcloud fails if a worker fails, but exits 0 if it cannot reach
# the node, so the workers must also print an acknowledgment.
run_on_node() {
  local output acknowledgment=nighthaze-command-succeeded exit_status=0
  for _ in 1 2 3; do
    output=$(call_tpu_api ssh "$pod_name" "--node=$1" --worker=all \
      "--command=$2 && echo $acknowledgment") || exit_status=$?
    [[ ! $output ]] || grep -vx "$acknowledgment" <<<"$output" || true
    if ((exit_status)) || [[ $output == *"$acknowledgment"* ]]; then return "$exit_status"; fi
    wait_poll_interval
  done
  echo "error: gcloud reached no worker of node $1 of $pod_name." >&2
  return 1
}

# COMMAND must be idempotent, and must not wait for other workers: gcloud connects to at most 64
# at a time, and repeats the command after a dropped connection.
run_on_all_workers() {
  local node_count=${option[slices]} index pid pids=() exit_status=0
  if ! $dry_run; then # An existing pod need not match --slices.
    node_count=$(call_tpu_api describe "$pod_name" "--format=value(tpu.nodeSpec.len())") || return
  fi
  for ((index = 0; index == 0 || index < node_count; index++)); do
    run_on_node "$index" "$1" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || exit_status=$?; done
  return "$exit_status"
}

# scp exits 0 without copying if ssh-agent lacks the key, so each worker verifies a checksum.
install_checkout() {
  local files=("$temporary_directory/nighthaze.tar" "$temporary_directory/tpu_worker.sh") checksum
  local message="error: scp did not copy the checkout; run ssh-add ~/.ssh/google_compute_engine."
  checksum=$(cat "${files[@]}" | cksum)
  call_tpu_api scp "${files[@]}" "$pod_name:" --node=all --worker=all &&
    run_on_all_workers "if [ \"\$(cat nighthaze.tar tpu_worker.sh | cksum)\" != '$checksum' ]; \
then echo '$message' >&2; exit 1; fi; $(format_worker_command install 'jax[tpu]')"
}

# Prints the workers' new log lines, and fails if one reports that the job failed. A connection
# error is only a warning, because the job does not depend on the connection.
print_job_log() {
  local output errors=$temporary_directory/ssh-errors
  output=$(call_tpu_api ssh "$pod_name" --node=all --worker=all \
    "--command=$(format_worker_command report "$1")" 2>"$errors") ||
    echo "warning: cannot read the log of every worker: $(tail -n 1 "$errors")" >&2
  [[ ! $output ]] || echo "$output"
  [[ $output != *"error: job $1 failed"* ]]
}

# One marker is sufficient: a worker exits 0 only after the barrier that follows the export.
# The subshell keeps the redirection from applying to a trap that runs during the call.
has_completion_marker() (call_storage_api cat "$workdir/launch/$1/*" &>/dev/null)

wait_for_job() {
  until has_completion_marker "$1"; do
    if is_pod_lost || ! print_job_log "$1"; then
      has_completion_marker "$1"
      return
    fi
    wait_poll_interval
  done
  print_job_log "$1" || true
}

# Every job has a new ID, so the marker of an earlier job in the same workdir does not count.
run_training() {
  active_job_id=$(generate_id)
  run_on_all_workers "$(format_worker_command start "$active_job_id" \
    "$workdir/launch/$active_job_id" .venv/bin/python -m nighthaze_jax.main --distributed \
    "${training_flags[@]}" "$@")" && wait_for_job "$active_job_id" && active_job_id=""
}

# One step with the pod's credentials reads the data and saves. The second run restores from that.
run_trial() {
  if $trial_passed; then return; fi
  local trial_workdir
  trial_workdir=$workdir-trial-$(generate_id)
  run_training "--workdir=$trial_workdir" --config.steps=1 &&
    run_training "--workdir=$trial_workdir" --config.steps=1 &&
    call_storage_api rm --recursive "$trial_workdir" && trial_passed=true
}

# Runs before queueing, so that a wrong bucket fails immediately.
check_gcs_access() {
  local url
  url=$workdir-trial-$(generate_id).txt
  echo "This bucket is writable." >"$temporary_directory/probe"
  if ! { call_storage_api cp "$temporary_directory/probe" "$url" &&
    call_storage_api cat "$url" && call_storage_api rm "$url"; }; then
    exit_with_error "cannot write and read $url."
  fi
}

# A detached job outlives this script unless it is stopped.
release_resources() {
  set +e
  trap : INT TERM HUP PIPE # Another signal must not skip the deletion of the pod.
  if [[ $active_job_id ]] && ! is_pod_lost; then
    echo "Stopping the workers." >&2
    wait # For a `start` command that is still in progress.
    run_on_all_workers "$(format_worker_command stop "$active_job_id")"
    print_job_log "$active_job_id"
  fi
  rm -rf "$temporary_directory"
  if $pod_created; then call_tpu_api delete "$pod_name" --force --quiet || exit 1; fi
}

temporary_directory=$(mktemp -d)
trap release_resources EXIT
trap 'exit 130' INT TERM HUP
cp "$checkout/launch/tpu_worker.sh" "$temporary_directory"
tar -C "$checkout" --exclude=__pycache__ -cf "$temporary_directory/nighthaze.tar" \
  nighthaze_jax configs input_pipeline pyproject.toml README.md .python-version
check_gcs_access

while true; do
  wait_until_active
  if install_checkout && run_trial && run_training "--workdir=$workdir"; then exit; fi
  was_preempted || exit_with_error "the run failed on a healthy pod, for the reason above."
  active_job_id=""
  echo "The pod was preempted. Training resumes from its last checkpoint on the next one."
done
