"""Layers made of the operators."""
