"""Small training runs under the libraries that Stoker has adapters for."""
