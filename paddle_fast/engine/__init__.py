"""Private: builds, loads and calls the ops. Only this folder knows their text format."""
