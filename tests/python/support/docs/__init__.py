"""The manual's pages, and what their examples need in order to run."""
