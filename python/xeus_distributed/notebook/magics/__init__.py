"""`%%distributed` and `%distributed`: what they add to the shell, and their commands."""
