__version__: str

def fail_at_exit() -> None:
    """Has this process exit with status 1 where it would have exited with 0."""
