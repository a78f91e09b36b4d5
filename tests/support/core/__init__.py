"""Helpers for tests that call the core's C interface. None of them needs Paddle."""
