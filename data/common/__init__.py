"""What the commands share: a shard folder's files, and the limits.

shards      writing token shards
vocabulary  a folder's tokenizer, and its record
json_files  the small JSON files that describe a folder
output      changing a folder safely
limits      how large, how many and how deep the inputs may be
"""
