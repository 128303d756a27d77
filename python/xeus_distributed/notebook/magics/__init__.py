"""`%%distributed` and `%distributed`: what the magics add to the shell, and their commands."""
