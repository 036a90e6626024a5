"""What workers and replicas tell each other."""
