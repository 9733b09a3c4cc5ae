"""`swarm doctor`: what this machine has, and how well it reaches a coordinator."""
