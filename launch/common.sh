# shellcheck shell=bash
# Shared by the launch scripts. Each sets its defaults in `option`, then calls `parse_arguments`.
set -euo pipefail

declare -A option
dry_run=false

print_usage() { sed -n '2,/^$/s/^# \{0,1\}//p' "$0"; }

exit_with_error() {
  echo "error: $*" >&2
  exit 1
}

# Parses `--NAME VALUE` and `--NAME=VALUE` into `option`, and the arguments after `--` into
# `training_flags`.
parse_arguments() {
  while (($#)) && [[ $1 != -- ]]; do
    local name=${1%%=*}
    name=${name#--}
    if [[ $1 == --help ]]; then
      print_usage
      exit
    elif [[ $1 == --dry-run ]]; then
      dry_run=true
    elif [[ $1 != --?* || -z ${option[$name]+defined} ]]; then
      exit_with_error "unknown option $1; see --help. The training flags follow --."
    elif [[ $1 == *=* ]]; then
      option[$name]=${1#*=}
    elif [[ ${option[$name]} == false ]]; then
      option[$name]=true
    else
      (($# > 1)) || exit_with_error "$1 requires a value."
      option[$name]=$2
      shift
    fi
    shift
  done
  (($# > 1)) || exit_with_error "pass the training flags after --, such as -- --config=prior:pod."
  # shellcheck disable=SC2034
  training_flags=("${@:2}")
}

require_options() {
  local name
  for name; do [[ ${option[$name]} ]] || exit_with_error "--$name is required; see --help."; done
}

# require_integer NAME MINIMUM
require_integer() {
  if [[ ! ${option[$1]} =~ ^(0|[1-9][0-9]*)$ ]] || ((option[$1] < $2)); then
    exit_with_error "--$1 must be an integer >= $2, got '${option[$1]}'."
  fi
}

# Prints the arguments as one command line that Bash parses back to the same arguments.
quote_arguments() { printf '%q ' "$@"; }

run_command() {
  if $dry_run; then echo "+ $(quote_arguments "$@")"; else "$@"; fi
}

# Replaces the shell process, so that the command receives signals directly.
exec_command() {
  if $dry_run; then run_command "$@"; else exec "$@"; fi
}
