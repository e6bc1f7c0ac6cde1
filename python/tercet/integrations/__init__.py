"""Tercet inside other frameworks. Each needs its optional extra."""
