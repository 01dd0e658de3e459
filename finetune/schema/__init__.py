"""Labels, protocols and decisions."""
