"""Private: FasterTransformer's T5 classes."""
