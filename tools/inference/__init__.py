"""A checkpoint as a model: loading, decoding, text and scoring."""
