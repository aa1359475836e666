"""All that changes with time: the epoch, the place in it, its saved form, and the ranks."""
