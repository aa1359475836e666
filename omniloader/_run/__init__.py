"""What runs a loop over any feed: settings, the cursor, workers and ranks."""
