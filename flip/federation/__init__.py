"""Resolves a request into a run, and takes it through one lifecycle on any transport."""
