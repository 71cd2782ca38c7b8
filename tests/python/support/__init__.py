"""What the tests share. Nothing here is a test, and nothing here is installed.

`private_stack` starts real daemons in a temporary home, and nearly every test uses it. Each
subpackage says what it holds.
"""
