"""The MoE calls under torch: autograd, ops, several ranks, and transformers."""
