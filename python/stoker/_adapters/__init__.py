"""The code behind `stoker.save`, `stoker.dcp`, `stoker.huggingface` and `stoker.lightning`.

Every adapter hands its data to the stager through a `path_writer.PathWriter`. The `dcp_` modules
save a directory from many ranks. The Hugging Face and Lightning adapters save ordinary `.pt` files
through `files`, and `pending` tracks each such file until it is durable.
"""
