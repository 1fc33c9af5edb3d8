"""A transformers model with Qwen3-30B-A3B's layers, on tilekit's experts and on the default ones.

    python moe_transformers.py

The model has four such layers, random weights and a small vocabulary. Times are in milliseconds for
the whole model. Decoding goes through `generate`, where the default is batched_mm on a GPU.
"""

import statistics
import time
from itertools import pairwise

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import tilekit.moe

CONFIG = Qwen3MoeConfig(
    vocab_size=4096,
    hidden_size=2048,
    moe_intermediate_size=768,
    num_hidden_layers=4,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
)
STEPS, ROUNDS = 24, 5


def random_tokens(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(CONFIG.vocab_size, shape, generator=generator).cuda()


def median_step(stamps):
    """The first steps compile the experts' kernels."""
    return statistics.median(b - a for a, b in pairwise(stamps[4:])) * 1e3


def now():
    torch.cuda.synchronize()
    return time.perf_counter()


def decoding_step(model, batch):
    def stamp(tokens, scores):
        stamps.append(now())
        return scores

    stamps, lengths = [], {"min_new_tokens": STEPS, "max_new_tokens": STEPS}
    model.eval().generate(random_tokens(batch, 16), logits_processor=[stamp], **lengths)
    return median_step(stamps)


def training_step(model, sequences):
    tokens, stamps = random_tokens(sequences, 2048), []
    for _ in range(STEPS // 2):
        model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()
        stamps.append(now())
    return median_step(stamps)


def main():
    tilekit.moe.register_transformers()
    print(torch.cuda.get_device_name())
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    default = model.config._experts_implementation
    cases = [(f"decoding, batch {batch}", decoding_step, batch) for batch in (1, 8, 64)]
    cases += [(f"training, {count} x 2048 tokens", training_step, count) for count in (2, 8)]
    for title, measure, size in cases:
        measure(model, size)  # attention sets itself up for each new length, at the first's cost
        times, peaks = {"tilekit": [], default: []}, {}
        for implementation in [*times] * ROUNDS:
            model.set_experts_implementation(implementation)
            torch.cuda.reset_peak_memory_stats()
            times[implementation].append(measure(model, size))
            peaks[implementation] = torch.cuda.max_memory_allocated() / 2**30
        for name, own in times.items():
            print(
                f"{title:26} {name:11} {statistics.median(own):6.2f} ms, peak {peaks[name]:.1f} GiB"
            )


if __name__ == "__main__":
    main()
