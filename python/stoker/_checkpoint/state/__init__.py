"""What a training state is made of. Both saving and restoring use these."""
