"""Saves, verifies and prunes a checkpoint that is a folder of some library's own files.

1. One rank, the leader, marks the folder as unfinished, and keeps aside what it held (`contents`).
2. The library saves as it always does. Each large file that it would write is copied to the stager
   instead, and it writes the small ones itself (`folder_save`).
3. The leader lists every rank's files, with their checksums (`file_list`). From here on the
   checkpoint survives the trainers, since it becomes whole with the stager's last file.
4. A thread waits for that, and only then removes older checkpoints. After a failure it puts back
   what the folder held (`commit`).

`choice` picks the folder to resume from, and those to remove. `edits` follows what the script
itself changes in a whole one.
"""
