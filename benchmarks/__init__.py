"""What Stepgate costs, as ratios measured side by side: `make bench`."""
