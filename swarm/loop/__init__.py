"""`swarm.join`: a user's own training loop as a worker."""
