"""What `stoker.save`, `stoker.dcp`, `stoker.huggingface` and `stoker.lightning` are made of.

All of them stage through a `path_writer`. Lightning's and Hugging Face's checkpoints are `files`.
"""
