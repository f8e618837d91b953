"""Reading logs: parsing, statistics, tables and plots. It does not import torch."""
