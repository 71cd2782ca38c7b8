#!/usr/bin/env bash
# Runs a training script under torchrun, which restarts every rank when one fails.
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

# A store of its own for each attempt. In the shared one, a restarted rank can read the address
# that a dead rank left there, and fail to connect.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# After SIGTERM the ranks finish a step and store it. torchrun would kill them after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

exec stoker run -- torchrun \
  --nnodes="$nodes" \
  --nproc-per-node="${RANKS_PER_NODE:-auto}" \
  --max-restarts="${RESTARTS:-3}" \
  --rdzv-backend=c10d \
  --rdzv-endpoint="${RENDEZVOUS:-localhost:0}" \
  --rdzv-id="${JOB_NAME:-train}" \
  "$@"
