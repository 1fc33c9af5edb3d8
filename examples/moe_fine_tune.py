"""Fine-tunes a transformers model on tilekit's expert layer, and generates with it.

A tiny random Qwen3-MoE learns one sentence, word by word. For a real model, pass the same
`experts_implementation` to `from_pretrained`.
"""

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import tilekit.moe

WORDS = ["each", "token", "goes", "to", "two", "of", "eight", "small", "experts"]


def main():
    tilekit.moe.register_transformers()
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=len(WORDS),
        hidden_size=64,
        moe_intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_config(config, experts_implementation="tilekit").to(device)
    tokens = torch.arange(len(WORDS), device=device)[None]
    # Only the routers and the experts learn, so all that is learned came through the kernels.
    trained = [parameter for name, parameter in model.named_parameters() if ".mlp." in name]
    optimizer = torch.optim.AdamW(trained, lr=1e-2)
    for step in range(12):
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward(inputs=trained)
        optimizer.step()
        optimizer.zero_grad()
        if step % 4 == 0:
            print(f"step {step}: loss {loss.item():.2f}")
    model.bfloat16().eval()
    words = [WORDS[token] for token in model.generate(tokens[:, :1], max_length=len(WORDS))[0]]
    assert words == WORDS, words
    print(f"{device}: generated {' '.join(words)!r}, which matches the sentence")


if __name__ == "__main__":
    main()
