"""Commands that make or fetch token shards: prepare.py, tasks.py and cached_fineweb10B.py.

reading    from the inputs to their documents
preparing  from documents to the tokens of the shards
common     a shard folder's files, and the limits
"""
