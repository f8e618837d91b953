import pytest
import torch
from support import run, toy_flags, write_data

pytest.register_assert_rewrite("parity92")
torch.set_num_threads(1)  # the tests themselves run side by side


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def text_run(tmp_path_factory):
    """The folder of a short run with GPT-2's vocabulary, so with the prefix loss. The pair mask would take seconds."""
    folder = tmp_path_factory.mktemp("text")
    flags = toy_flags(vocab_size=50257, data=write_data(folder / "data", 50257), steps=6, val_every=0, val_tokens=600)
    run("train_gpt.py", *flags, "--set", "pair_mask=false", "--out", folder, "--run-id", "text")
    return folder / "text"


@pytest.fixture(scope="session")
def transformers(tmp_path_factory):
    """The library, keeping its copies of model code out of the user's cache."""
    import transformers

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield transformers
