"""All that a call of a module depends on besides its arguments, and how helpers are kept up with it."""
