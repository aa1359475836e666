"""The feeds of indexed data."""
