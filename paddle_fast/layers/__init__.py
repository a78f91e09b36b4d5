"""Private: the paddle.nn.Layer classes."""
