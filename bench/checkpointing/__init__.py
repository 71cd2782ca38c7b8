"""The sections of bench/checkpoint.py, and what they share."""
