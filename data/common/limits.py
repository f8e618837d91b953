"""How large, how many and how deep the things are that the data commands take."""

import train_gpt
from train_gpt import UsageError

DOCUMENT_CHARACTERS = 50_000_000  # over ten times War and Peace; also of a line, a row and a JSON value
BLANKS = 1_000_000  # lines, or documents, with no text
BLANKS_PER_TEXT = 100
ROWS_BEFORE_TEXT = 100_000  # of a JSON file, before it is given up as having no such field
FILES = 1_000_000  # entries below one folder
FOLDER_DEPTH = 100
SHARDS = 10_000
SHARD_TOKENS = 2**31 - 1  # the header's count is an int32
HELD_OUT_DOCUMENTS = 10_000_000  # their hashes stay in memory
WEIGHTS = 1e-6, 1e15  # the least and the most, so that a share or a count of tokens will do
EPOCHS = 1000  # of a source in a mix
SEPARATOR_CHARACTERS = 1000
RECORD_BYTES = 1_000_000  # of vocabulary.json and task.json
TOKENIZER_BYTES = train_gpt.TOKENIZER_BYTES
IDS = int(train_gpt.LIMITS["vocab_size"])
LEARNT_CHARACTERS = 1_000_000_000  # that a tokenizer is trained on
LEARNT_UNSPACED = 10_000_000  # of those, in runs longer than LEARNT_WORD
LEARNT_WORD = 1000  # the time to train grows with the square of a word's length
TASK_TOKENS = 1_000_000_000
TASK_DIFFICULTY = 1000
DOWNLOAD_BYTES = 1_000_000_000  # five times a FineWeb shard


def too_long() -> str:
    return f"a document is longer than the limit of {DOCUMENT_CHARACTERS:,} characters; cut it into several"


class Blanks:
    """Stops a file that is next to nothing but blanks, of which a small compressed one can hold billions."""

    def __init__(self, path: object, what: str) -> None:
        self.path = path
        self.what = what
        self.excess = 0

    def count(self, is_blank: bool) -> None:
        if is_blank:
            self.excess += 1
            if self.excess > BLANKS:
                raise UsageError(f"{self.path} has more than the limit of {BLANKS:,} {self.what} with next to no text")
        elif self.excess:
            self.excess = max(0, self.excess - BLANKS_PER_TEXT)
