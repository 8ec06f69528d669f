#!/usr/bin/env bash
# Runs on each TPU worker, where tpu_pod.sh copies it next to nighthaze.tar. gcloud repeats a
# command after a dropped connection, so every subcommand is idempotent.
#
#   tpu_worker.sh install [REQUIREMENT...]
#   tpu_worker.sh start JOB_ID MARKER_DIRECTORY COMMAND...
#   tpu_worker.sh report JOB_ID
#   tpu_worker.sh stop JOB_ID
set -euo pipefail

readonly STOP_TIMEOUT_SECONDS=300
script=$(realpath "$0")
archive=$(dirname "$script")/nighthaze.tar
mkdir -p "${archive%.tar}"
cd "${archive%.tar}"

install_checkout() {
  exec 8>install.lock 9>>device.lock
  flock 8
  if ! flock --wait 5 9; then
    echo "error: $HOSTNAME is still running an earlier job. To save and stop it, run" \
      "'bash tpu_worker.sh stop $(<device.lock)' on all workers." >&2
    exit 1
  fi
  rm -rf nighthaze_jax configs input_pipeline
  tar -xf "$archive"
  # --target leaves the system's Python unchanged, and works where that is externally managed.
  python3 -m pip install --quiet --upgrade --target .uv uv
  .uv/bin/uv venv --quiet --clear --python "$(<.python-version)" .venv
  .uv/bin/uv pip install --quiet --python .venv --editable '.[gcs]' "$@"
}

# The job's processes inherit its lock, so the lock is held exactly while the job runs.
is_job_running() { [[ -e jobs/$1/lock ]] && ! flock --shared --nonblock "jobs/$1/lock" true; }

start_job() {
  mkdir -p "jobs/$1"
  exec 8>"jobs/$1/lock"
  if flock --nonblock 8 && [[ ! -e jobs/$1/log ]]; then
    setsid bash "$script" run "$@" </dev/null >"jobs/$1/log" 2>&1 &
    echo $! >"jobs/$1/pid"
  fi
}

# Runs COMMAND, writes the completion marker if it succeeds, and records the exit status.
run_job() {
  local job_id=$1 marker_directory=$2 exit_status=0
  trap : TERM # COMMAND handles the signal that stop_job sends to the process group.
  {
    flock 9 && echo "$job_id" >device.lock && PYTHONUNBUFFERED=1 "${@:3}"
  } 9>>device.lock && write_marker "$marker_directory/$HOSTNAME" || exit_status=$?
  echo "$exit_status" >"jobs/$job_id/exit_status"
}

# Uses the training code's GCS client and credentials.
write_marker() {
  .venv/bin/python -c 'import sys
from nighthaze_jax.runtime.file_writes import write_atomically
from nighthaze_jax.runtime.paths import parse_path
write_atomically(parse_path(sys.argv[1]), b"completed\n")' "$1"
}

# Prints the log's new lines, and an error line that tpu_pod.sh matches if the job has failed.
report_job() {
  local directory=jobs/$1 exit_status=0 printed_count line_count
  if ! is_job_running "$1"; then
    exit_status=$(cat "$directory/exit_status" 2>/dev/null) || exit_status="unknown (killed)"
    # Terminate the last line, so that it is counted.
    [[ ! $(tail -c 1 "$directory/log") ]] || echo >>"$directory/log"
  fi
  if [[ -e $directory/log ]]; then
    printed_count=$(cat "$directory/printed_count" 2>/dev/null) || printed_count=0
    line_count=$(wc -l <"$directory/log")
    awk -v first="$printed_count" -v last="$line_count" -v host="$HOSTNAME" \
      'NR > first + 0 && NR <= last + 0 { print "[" host "] " $0; fflush() }' "$directory/log"
    echo "$line_count" >"$directory/printed_count"
  fi
  [[ $exit_status == 0 ]] || echo "error: job $1 failed on $HOSTNAME with status $exit_status."
}

# SIGTERM on any worker makes all workers save a checkpoint and exit.
stop_job() {
  is_job_running "$1" || return 0
  kill -TERM -- "-$(<"jobs/$1/pid")" || true
  flock --shared --wait "$STOP_TIMEOUT_SECONDS" "jobs/$1/lock" true ||
    kill -KILL -- "-$(<"jobs/$1/pid")"
}

# Bash parses this block, with its `exit`, before running it, so scp may overwrite the file.
{
  case ${1:-} in
    install) install_checkout "${@:2}" ;;
    start) start_job "${@:2}" ;;
    run) run_job "${@:2}" ;;
    report) report_job "$2" ;;
    stop) stop_job "$2" ;;
    *) sed -n '2,/^set/s/^# \{0,1\}//p' "$script" >&2 && exit 1 ;;
  esac
  exit
}
