"""Real clients and daemons, under faults (`crash`) or for a long time (`soak`)."""
