"""The names that `stepgate.tf` offers, by area."""
