"""Calling and building exported models. Only building imports torch."""
