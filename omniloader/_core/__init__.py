"""The arithmetic of batching: NumPy only, and no state.

Saved state is a place in what these functions return. To change any result, raise `VERSION` in
`planner.py`, and keep the old way for states that name the old number.
"""
