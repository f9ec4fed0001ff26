"""The gRPC servicers. They only translate."""
