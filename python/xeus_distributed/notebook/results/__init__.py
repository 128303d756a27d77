"""What comes back from ranks: binding it, and keeping it for `%distributed recover`."""
