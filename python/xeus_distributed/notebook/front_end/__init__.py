"""Output, widgets and breakpoints, as the notebook's front end sees them."""
