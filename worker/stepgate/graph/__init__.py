"""A TF1-style graph engine on numpy. Programs reach it through `stepgate.tf`."""
