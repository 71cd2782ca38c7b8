#!/usr/bin/env bash
# Runs a training script under torchrun, and restarts every rank when one fails or hangs.
# Give the same command on each node. See docs/operations/schedulers.md.
# Usage: [NODES=2 RENDEZVOUS=HOST:PORT] train.sh [TORCHRUN OPTION]... SCRIPT [ARGUMENT]...
set -euo pipefail

if (($# == 0)); then
  echo "usage: [NODES=2 RENDEZVOUS=HOST:PORT] $0 [TORCHRUN OPTION]... SCRIPT [ARGUMENT]..." >&2
  exit 2
fi
nodes=${NODES:-1}
if [[ $nodes != 1 && -z ${RENDEZVOUS:-} ]]; then
  echo "$0: $nodes nodes need a place to meet; set RENDEZVOUS to HOST:PORT on one of them" >&2
  exit 2
fi

# After SIGTERM the ranks finish a step and store it. torchrun would kill them after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

exec stoker run --restarts="${RESTARTS:-3}" -- torchrun \
  --nnodes="$nodes" \
  --nproc-per-node="${RANKS_PER_NODE:-auto}" \
  --rdzv-backend=c10d \
  --rdzv-endpoint="${RENDEZVOUS:-localhost:0}" \
  --rdzv-id="${JOB_NAME:-train}" \
  "$@"
