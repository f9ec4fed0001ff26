"""Inputs: datasets, their iterators, and queues."""
