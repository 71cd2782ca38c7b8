#!/usr/bin/env bash
# Runs a training script under torchrun on each node. When the job is preempted, or nears its time
# limit, its newest step goes to storage and the job goes back in the queue.
# See docs/operations/schedulers.md.
# Usage: sbatch [SBATCH OPTION]... train.sbatch [TORCHRUN OPTION]... SCRIPT [ARGUMENT]...
#
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
set -uo pipefail

if (($# == 0)); then
  echo "usage: sbatch train.sbatch [TORCHRUN OPTION]... SCRIPT [ARGUMENT]..." >&2
  exit 2
fi

# One node's task. Exits with 143 if it was told to stop, and otherwise as torchrun did.
# shellcheck disable=SC2317  # srun calls it.
run_node() {
  local job status stopped=false
  trap 'stopped=true; kill -TERM "${job:-}" 2>/dev/null' TERM
  stoker run --restarts="${RESTARTS:-3}" -- torchrun "$@" &
  job=$!
  wait "$job"
  status=$?
  trap '' TERM
  if $stopped; then
    wait
    status=143
  fi
  # Slurm kills what a task leaves behind, so a private stager must write its newest step now.
  stoker down || echo "$SLURMD_NODENAME: the newest step may not have reached storage" >&2
  return "$status"
}

# After SIGTERM the ranks finish a step and store it. torchrun would kill them after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
options=(
  --nnodes="$SLURM_JOB_NUM_NODES"
  --nproc-per-node="${RANKS_PER_NODE:-auto}"
  --rdzv-backend=c10d
  --rdzv-endpoint="${RENDEZVOUS:-${nodes[0]}:29400}"
  --rdzv-id="$SLURM_JOB_ID"
)

is_running() { [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; }

# The job ends when this script does, so it outlasts SIGTERM and waits for the tasks. Slurm signals
# the tasks itself when it ends a job, but `scancel --batch` and `--full` may reach only this script.
trap 'is_running && scancel --signal=TERM "$SLURM_JOB_ID"' TERM
# srun answers SIGTERM by killing the tasks, so it is kept out of this script's process group. With
# SignalChildrenProcesses=yes it is signalled as the job ends, but Slurm then refuses its request.
# The first node to finish must not end the others, which may still be writing.
setsid --wait srun --kill-on-bad-exit=0 --wait=0 \
  --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" \
  bash -c "$(declare -f run_node); run_node \"\$@\"" run_node "${options[@]}" "$@" &
tasks=$!
while kill -0 "$tasks" 2>/dev/null; do wait "$tasks"; done
wait "$tasks"
status=$?

# Slurm does not requeue a job that ends by itself within its grace time. One that is no longer
# RUNNING has been requeued already, or cancelled.
if ((status == 143)) && is_running; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
