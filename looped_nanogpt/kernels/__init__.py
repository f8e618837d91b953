"""Faster ways to compute the operations of the script's Kernels. Nothing here decides whether one is used."""
