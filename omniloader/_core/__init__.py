"""The arithmetic of batching: NumPy only, and no state."""
