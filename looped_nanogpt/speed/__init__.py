"""Chooses among the kernels, follows a fork's edits, and replays passes as CUDA graphs."""
