"""From documents to the tokens of the shards.

inputs           the plan: each source's files to train on, and to hold out
corpus           carrying out that plan
feed             one source's documents, tokenized as they are needed
split            holding documents out for validation
mix              mixing the sources by their shares
encode           tokenizing on all cores
train_tokenizer  training a byte-level BPE
task_kinds       the synthetic tasks' documents and answers
"""
