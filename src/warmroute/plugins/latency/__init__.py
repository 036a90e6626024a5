"""llm-d's latency types, backed by the default policy's timing model."""
