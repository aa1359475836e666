"""The parts of `read_lengths`: one module for each kind of file, and what they share."""
