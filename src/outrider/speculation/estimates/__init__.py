"""What is learned while serving: what a pass costs, and how likely a guess is."""
