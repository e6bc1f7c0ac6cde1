"""Tests that run on several processes."""
