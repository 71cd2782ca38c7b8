"""Training runs and jobs to checkpoint, and ways to compare what was restored."""
