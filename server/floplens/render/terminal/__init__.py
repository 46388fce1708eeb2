"""Tables and exports for the terminal and for notebooks."""
