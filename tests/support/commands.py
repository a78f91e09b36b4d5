"""Runs the `paddle-fast` command, and reads what it prints."""


def report(text):
    return {name: rest.strip() for name, _, rest in (s.partition(":") for s in text.splitlines())}
