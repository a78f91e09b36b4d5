"""The fused `generate` of PaddleNLP's and PaddleFormers' pretrained models."""
