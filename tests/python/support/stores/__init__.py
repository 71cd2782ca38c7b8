"""Object stores on loopback: a real one, and two that misbehave on request."""
