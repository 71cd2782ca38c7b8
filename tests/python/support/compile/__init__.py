"""Projects and jobs to compile, and ways to ask a stack what it built."""
