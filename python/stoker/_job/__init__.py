"""What must run inside a job's processes for `stoker run`, whose supervisor is in services/cli/.

Python imports this package as it starts under `stoker run`, so it imports nothing itself.
"""

SOCKET_VARIABLE = "STOKER_RUN_SOCKET"
# It is set under `--checkpoints`, and names the log of the checkpoints that the job has written.
CHECKPOINTS_VARIABLE = "STOKER_CHECKPOINTS"
