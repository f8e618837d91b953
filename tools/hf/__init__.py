"""What an export carries, for Hugging Face transformers."""
