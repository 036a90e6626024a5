"""What is kept of single requests: the log, explanations, spans and recordings."""
