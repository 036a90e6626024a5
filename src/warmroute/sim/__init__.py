"""A model of LLM servers that runs in any clock, real or virtual."""
