import pytest

from stepgate import tf


@pytest.fixture
def sess():
    """A default session on a fresh default graph."""
    with tf.Session(graph=tf.Graph()) as session:
        yield session
