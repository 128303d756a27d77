"""Ways of looking into a rank: stacks, positions, debuggers, and what ranks have in common."""
