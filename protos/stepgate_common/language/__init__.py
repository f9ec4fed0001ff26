"""What people type: patterns, conditions and expressions."""
