"""Events in, figures out: pure functions of a trace."""
