"""What the user chooses: options, settings, scenarios and formulas."""
