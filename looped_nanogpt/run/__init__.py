"""All that surrounds the training loop. start.py puts it together."""
