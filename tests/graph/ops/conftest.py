from tests.graph.core.conftest import sess as sess
