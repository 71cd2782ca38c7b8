"""Throw-away networks, machines, environments and servers to run Stoker in."""
