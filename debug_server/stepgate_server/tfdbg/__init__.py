"""Stock TensorFlow workers: what their debug wrappers send, and a stand-in for the agent they lack.

`roster` decides which worker a stream belongs to, `conversation` follows one stream and counts its
replies, and `agent` obeys the hub on that worker's behalf. Nothing here imports TensorFlow.
"""
