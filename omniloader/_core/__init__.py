"""The arithmetic of batching: NumPy only, and no state.

Saved state is a place in what these functions return. To change any result, raise
`Planner.version`, and keep the old way in `_state/planners.py`.
"""
