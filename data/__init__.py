"""Commands that make or fetch token shards."""
