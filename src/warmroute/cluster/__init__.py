"""Links between workers and replicas, so that several processes route as one."""
