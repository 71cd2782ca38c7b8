"""A stateful property test of the checkpoint protocol, against real stagers and real jobs.

`rules` draws the operations, `world` carries them out, and `model` says what must be true after
each. The rest is scenery: `jobs`, `stagers`, `stores`, and the `contents` of each save.
"""
