"""Commands that read or drive training runs."""
