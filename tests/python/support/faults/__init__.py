"""Ways to make a disk fail, memory run short or a file hold nonsense."""
