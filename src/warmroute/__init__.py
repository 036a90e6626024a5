"""A router that sends each LLM request where its prefix and LoRA adapter are warm."""
