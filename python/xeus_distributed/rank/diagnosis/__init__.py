"""Ways of looking into a rank: stacks, positions, the debugger and the profiler."""
