"""Private: the swap for Paddle's own layers, and what every fused layer shares."""
