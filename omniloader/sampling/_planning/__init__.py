"""The arithmetic of an epoch: pure NumPy functions from lengths to batches, without torch.

Saved state is an offset into what these functions return. A change to any result needs a new
`PLANNER` number in `_state.py`, and the old way kept for states that name the old number.
"""
