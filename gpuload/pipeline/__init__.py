"""From chunks to batches, ahead of the training loop: prefetch, gather and statistics."""
