"""Results that are kept current from changes alone."""
