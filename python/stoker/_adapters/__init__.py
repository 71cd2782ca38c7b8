"""The code behind `stoker.save`, `stoker.dcp` and the adapters of training libraries.

Every adapter hands its data to the stager through a `path_writer.PathWriter`. The `dcp_` modules
save a directory from many ranks. `files` saves one ordinary `.pt` file, which `pending` tracks
until it is durable, and `readers` has other code wait for. `folders` saves a set of files as one
checkpoint, and `libraries` maps each library onto those.
"""
