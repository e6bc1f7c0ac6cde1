"""Tests of the operators, on every backend."""
