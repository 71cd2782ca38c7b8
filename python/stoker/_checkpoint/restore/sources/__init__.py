"""Opens each kind of checkpoint as a `Source`, which gives a tree and reads its tensors."""
