"""Generates from an exported model on the CPU and on the GPU:  exported_on_gpu.py FOLDER"""

import sys

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True, dtype=torch.float32)
results = []
for device in ("cpu", "cuda"):
    prompt = torch.tensor([[0, 5, 38, 269, 7, 52]], device=device)
    model.to(device)
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4, min_new_tokens=4)
    results.append((tokens.cpu(), model(prompt).logits.detach().cpu()))
torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
print("generated", results[1][0].shape[1] - prompt.shape[1])
