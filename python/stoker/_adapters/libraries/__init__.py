"""One module for each training library, with only what is particular to it."""
