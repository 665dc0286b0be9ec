"""Turns one declaration into an op that works everywhere in torch."""
