"""Private: the work behind each `paddle-fast` command."""
