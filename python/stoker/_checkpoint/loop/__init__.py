"""`Checkpointer.steps`. `steps` is the loop itself, and the place to start reading."""
