"""The loops of frameworks. Each has a module here, which is imported only after the framework."""
