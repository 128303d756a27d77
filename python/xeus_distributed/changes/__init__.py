"""What the notebook changed inside modules and objects, as edits that a rank can make to its own."""
