"""The agent: a worker's link to the server, its gate and its breakpoints.

Adapters get theirs from `registry.agent_for`, and speak to it in the terms of `interface`.
"""
