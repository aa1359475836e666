"""Every saved format, and the only code that knows the old ones."""
