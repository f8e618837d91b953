"""The parts of sweep.py: its variants, their processes, and the folder's README."""
