"""Adapters report one framework's runs, steps and tensors to the agent."""
