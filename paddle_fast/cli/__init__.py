"""Private: the `paddle-fast` command."""
