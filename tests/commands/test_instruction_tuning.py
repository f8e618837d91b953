"""An exported model under TRL and PEFT, and with new tokens."""

import json
from pathlib import Path

import pytest
import torch
from checkpoint_support import example_arguments, examples, small_tokenizer, text_checkpoint
from support import toy_flags

from data import prepare
from looped_nanogpt.run.start import full_run
from tools import export

PAIRS = {"Who runs to the door?": " The dog.", "Who sleeps?": " The cat sleeps."}


@pytest.fixture
def exported(tmp_path, monkeypatch, transformers):
    """The model and the tokenizer of docs/using.md, in the working directory beside its instructions."""
    text_checkpoint(tmp_path / "logs", small_tokenizer()).parent.rename(tmp_path / "logs" / "RUN")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    export.run(example_arguments("python tools/export.py"))
    rows = [json.dumps({"prompt": prompt, "completion": completion}) for prompt, completion in PAIRS.items()]
    (tmp_path / "instructions.jsonl").write_text("\n".join(rows))
    return loaded(transformers, "exported")


def loaded(transformers, folder):
    kinds = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    return [kind.from_pretrained(folder, trust_remote_code=True) for kind in kinds]


def test_the_documented_example_learns_to_answer_and_to_stop(exported, transformers, capsys):
    exec(examples("python")[1], {})
    answers = [prompt + completion for prompt, completion in PAIRS.items()]
    assert capsys.readouterr().out.endswith(f"{answers}\n")

    model, tokenizer = loaded(transformers, "tuned")
    (ids,) = model.generate(**tokenizer(["Who sleeps?"], return_tensors="pt"), max_new_tokens=40).tolist()
    assert ids == tokenizer(answers[1] + tokenizer.eos_token).input_ids


def test_trl_trains_on_the_models_own_loss_of_the_completions(exported):
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = exported
    nats = []
    for prompt, completion in PAIRS.items():
        ids = torch.tensor(tokenizer(prompt + completion + tokenizer.eos_token).input_ids)
        losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        nats += losses[len(tokenizer(prompt).input_ids) - 1 :].tolist()

    table = model.gpt.ngram.table.detach().clone()
    data = load_dataset("json", data_files="instructions.jsonl", split="train")
    trainer = SFTTrainer(
        model, SFTConfig("out", max_steps=1, use_cpu=True), train_dataset=data, processing_class=tokenizer
    )
    assert trainer.train().training_loss == pytest.approx(sum(nats) / len(nats), rel=1e-4)
    assert not torch.equal(model.gpt.ngram.table, table)


def test_an_adapter_computes_what_its_merged_weights_do(exported):
    from peft import LoraConfig, get_peft_model

    model, tokenizer = exported
    prompts = tokenizer(list(PAIRS), padding=True, return_tensors="pt")
    plain = model(**prompts).logits
    adapted = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    logits = adapted(**prompts).logits
    text = adapted.generate(**prompts, max_new_tokens=5)
    assert (logits - plain).abs().max() > 0.1

    merged = adapted.merge_and_unload()
    torch.testing.assert_close(merged(**prompts).logits, logits, atol=1e-3, rtol=0)
    assert torch.equal(merged.generate(**prompts, max_new_tokens=5), text)


def test_checkpointing_recomputes_the_mlps_and_changes_no_gradient(exported):
    model, tokenizer = exported
    ids = tokenizer("The dog runs to the door", return_tensors="pt").input_ids
    calls = []
    model.gpt.blocks[0].mlp.register_forward_pre_hook(lambda *_: calls.append(model.gradient_checkpointing))
    grads = []
    for model.gradient_checkpointing in (False, True):
        model.train().zero_grad()
        model(ids, labels=ids).loss.backward()
        grads.append([p.grad for p in model.parameters() if p.grad is not None])
    torch.testing.assert_close(*grads)
    assert calls.count(True) == 2 * calls.count(False) > 0


def test_the_usual_collator_keeps_the_end_in_the_loss(exported, transformers):
    _, tokenizer = exported
    texts = [tokenizer(text + tokenizer.eos_token) for text in PAIRS]
    labels = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)(texts)["labels"]
    assert labels[:, -1].tolist() == [tokenizer.eos_token_id] * 2 and (labels == -100).any()


@pytest.mark.parametrize("added", [1, 200])
def test_new_tokens_leave_the_others_as_they_were_and_can_be_generated(added, exported, transformers):
    model, tokenizer = exported
    old = model.settings.vocab_size
    prompt = tokenizer("The dog runs to the door", return_tensors="pt").input_ids
    states = []
    model.gpt.register_forward_hook(lambda *call: states.append(call[-1]))
    rows = model.get_output_embeddings().weight[: old + 1].clone()  # with the pointer's gate
    model(prompt)

    tokenizer.add_special_tokens({"additional_special_tokens": [f"<new{i}>" for i in range(added)]})
    with_new = tokenizer("The dog<new0>", return_tensors="pt").input_ids
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        model(with_new)
    embedding = model.resize_token_embeddings(len(tokenizer))
    assert embedding is model.get_input_embeddings() and embedding.num_embeddings == len(embedding.weight)
    model(prompt)
    assert torch.equal(*states)
    assert torch.equal(model.get_output_embeddings().weight[[*range(old), len(tokenizer)]], rows)

    model.save_pretrained("resized")
    tokenizer.save_pretrained("resized")
    again, _ = loaded(transformers, "resized")
    assert torch.equal(again(with_new).logits, model(with_new).logits)
    scores = again.generate(with_new, max_new_tokens=1, output_scores=True, return_dict_in_generate=True).scores
    assert scores[0][0].isfinite().nonzero()[:, 0].tolist() == list(range(len(tokenizer)))
    with pytest.raises(ValueError, match="document start"):
        model.resize_token_embeddings(0)


def test_a_turn_sees_past_the_end_token_and_a_packed_text_sees_only_itself(exported):
    model, tokenizer = exported
    one, other = (tokenizer(text + tokenizer.eos_token).input_ids for text in ("The dog runs", "The cat sleeps"))
    last = tokenizer("Who runs to the door?", add_special_tokens=False).input_ids
    ends = [model(torch.tensor([[*first[:3], *one[-4:], *last]])).logits[0, -1] for first in (one, other)]
    assert (ends[0] - ends[1]).abs().max() > 1e-3

    texts = [one, last, [one[0], *other]]
    ids = torch.tensor([sum(texts, [])])
    positions = torch.tensor([[i for text in texts for i in range(len(text))]])
    packed = model(ids, position_ids=positions, labels=ids)
    apart = [model(torch.tensor([text]), labels=torch.tensor([text])) for text in texts]
    torch.testing.assert_close(packed.logits, torch.cat([output.logits for output in apart], 1), atol=1e-4, rtol=0)
    scored = len(one) - 1, len(last) - 1, len(other) - 1
    nats = sum(count * output.loss.item() for count, output in zip(scored, apart, strict=True))
    assert packed.loss.item() == pytest.approx(nats / sum(scored), rel=1e-4)


def test_the_logits_have_the_heads_own_height_and_the_hidden_states_lead_to_them(exported):
    model, tokenizer = exported
    output = model(**tokenizer(list(PAIRS), padding=True, return_tensors="pt"), output_hidden_states=True)
    shape = *output.logits.shape[:2], model.config.hidden_size
    assert [state.shape for state in output.hidden_states] == [shape] * (model.config.num_hidden_layers + 1)
    head = model.get_output_embeddings()(output.hidden_states[-1])
    log_z = (23 * torch.sigmoid((head + 5) / 7.5)).logsumexp(-1)
    torch.testing.assert_close(output.logits.logsumexp(-1), log_z, atol=1e-3, rtol=0)


def chat(name, pet):
    turns = f"{name} has a {pet}", "Good", f"What has {name}", pet
    return [dict(role=("user", "assistant")[i % 2], content=text) for i, text in enumerate(turns)]


@pytest.mark.slow
@pytest.mark.parametrize("packing", [False, True])
def test_a_chat_with_a_stock_template_answers_from_an_earlier_turn(packing, tmp_path, monkeypatch, transformers):
    import trl
    from datasets import Dataset

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    cases = [(name, pet) for name in ("Ann", "Bob") for pet in ("dog", "cat", "hen", "fox")]
    turns = [f"<|{turn['role']}|>\n{turn['content']}\n" for case in cases for turn in chat(*case)]
    Path("text.txt").write_text("".join(turns) * 80)
    prepare.run(["text.txt", "--train-tokenizer", "330", "--out", "d"])
    flags = toy_flags(data="d", depth=3, head_dim=16, steps=24, windows=(64, 64), window_unit=16, run_id="x")
    assert full_run(flags[2:]) == 0  # without its --vocab-size
    export.run(["logs/x", "--out", "exported"])
    model, tokenizer = loaded(transformers, "exported")

    rows = [dict(prompt=chat(*case)[:3], completion=chat(*case)[3:]) for case in cases]
    template = Path(trl.__file__).with_name("chat_templates") / "tinyllama.jinja"  # each turn ends in the end token
    options = dict(max_steps=300, learning_rate=5e-3, use_cpu=True, bf16=False, save_strategy="no", max_length=256)
    options |= dict(packing=packing, per_device_train_batch_size=2 if packing else 8, gradient_checkpointing=False)
    config = trl.SFTConfig("out", chat_template_path=str(template), **options)
    trl.SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer).train()

    for name, pet in cases:  # the question alone leaves four answers open
        prompt = tokenizer.apply_chat_template(chat(name, pet)[:3], add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**prompt, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(answer) == pet + tokenizer.eos_token


def test_trl_can_clone_another_tokenizers_template(exported, transformers):
    from trl import clone_chat_template

    model, tokenizer = exported
    _, source = loaded(transformers, "exported")
    source.add_special_tokens({"eos_token": "<|turn_end|>"})
    source.chat_template = "{% for turn in messages %}{{ turn.content }}<|turn_end|>{% endfor %}"
    source.save_pretrained("source")
    model, tokenizer, _ = clone_chat_template(model, tokenizer, "source")
    ids = tokenizer.apply_chat_template(chat("The", "dog"), return_tensors="pt")["input_ids"]
    assert tokenizer.eos_token_id in ids and model(ids, labels=ids).loss.isfinite()
