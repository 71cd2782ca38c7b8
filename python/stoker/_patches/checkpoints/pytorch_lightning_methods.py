"""The patch of `lightning_methods`, for the package `pytorch_lightning`."""

from stoker._patches.checkpoints.lightning_methods import make_patch

PATCH = make_patch(__name__, "pytorch_lightning")
