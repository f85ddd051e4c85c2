"""Data, partitions, pretrained models and metrics."""
