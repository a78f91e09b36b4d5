"""Private: PaddleNLP's fused classes."""
