"""Batching data that is too big to index."""
