"""A real checkpoint's tokens and gradients, on tilekit's experts and on transformers' eager ones.

    python moe_checkpoint.py [name or folder]

The default downloads 2.5 GB. It runs on a GPU if there is one, and takes minutes on a CPU. Errors
are against the same model in float32, so eager's show what bf16 alone costs.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilekit.moe

QUESTION = "Why is the sky blue? Answer in one sentence."
NEW_TOKENS = 24


def gradients(model, tokens):
    """The loss, and the gradients of all routers and of the first and the last layer's experts."""
    own = dict(model.named_parameters())
    experts = [parameter for parameter in own.values() if parameter.dim() == 3]
    routers = [parameter for name, parameter in own.items() if "router" in name]
    groups = {"first experts": experts[:2], "last experts": experts[-2:], "routers": routers}
    model.requires_grad_(False).zero_grad()
    for parameter in (*experts[:2], *experts[-2:], *routers):
        parameter.requires_grad_()
    (loss := model(tokens, labels=tokens).loss).backward()
    found = {name: torch.cat([p.grad.float().flatten() for p in g]) for name, g in groups.items()}
    return loss.item(), found


def main(name="ibm-granite/granite-3.1-1b-a400m-instruct"):
    tilekit.moe.register_transformers()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    texts, results, start = {}, {}, prompt["input_ids"].shape[1]
    for implementation in ("eager", "tilekit"):
        model.set_experts_implementation(implementation)
        text = model.generate(**prompt.to(device), max_new_tokens=NEW_TOKENS, do_sample=False)
        print(f"{implementation}: {tokenizer.decode(text[0, start:])!r}")
        texts[implementation] = text
        results[implementation] = gradients(model, texts["eager"])
    pairs = list(zip(*(text[0, start:].tolist() for text in texts.values()), strict=False))
    print(f"{sum(a == b for a, b in pairs)} of {len(pairs)} tokens are the same")
    model.float().set_experts_implementation("eager")
    loss, exact = gradients(model, texts["eager"])
    print(f"float32: loss {loss:.4f}")
    for implementation, (loss, found) in results.items():
        errors = (f"{n} {torch.dist(found[n], due) / due.norm():.3f}" for n, due in exact.items())
        print(f"{implementation}: loss {loss:.4f}; errors of gradients:", ", ".join(errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
