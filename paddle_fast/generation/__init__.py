"""Private: what a loaded model does, from its arguments to its results."""
