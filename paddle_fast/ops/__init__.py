"""Private: builds, loads and calls the custom ops."""
