"""Errors, files and forks: what the commands share."""
