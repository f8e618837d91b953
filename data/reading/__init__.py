"""From the inputs to their documents.

documents       the reader, which the other parts serve
folders         which files the inputs stand for
hub             a data set on the hub, read in blocks
configurations  which of its configurations is read
splits_by_name  a data set's own splits
source          an input as a decompressed stream
formats         which format it has
texts           plain text, JSON, CSV and Parquet
tokens          files of ready-made tokens
coverage        how much of a text a tokenizer loses
demo            the demo corpus
"""
