"""The ready-made estimators of `tf.estimator`. Their loss is the sum over a batch."""

from collections.abc import Sequence
from typing import Any

from stepgate.graph.estimator.estimator import Estimator
from stepgate.graph.estimator.heads import ClassHead, Head
from stepgate.graph.estimator.models import ModelPart, linear_part, model_fn_for, network_part
from stepgate.graph.estimator.spec import RunConfig
from stepgate.graph.layers.losses import Reduction
from stepgate.graph.train.checkpoint_state import StrPath

_COMBINED_LINEAR_RATE, _COMBINED_NETWORK_RATE = 0.005, 0.001


class LinearClassifier(Estimator):
    def __init__(
        self,
        feature_columns: Any,
        model_dir: StrPath | None = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Sequence[str] | None = None,
        optimizer: Any = "Ftrl",
        config: RunConfig | None = None,
        partitioner: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str = Reduction.SUM,
        sparse_combiner: str = "sum",
    ) -> None:
        head = ClassHead(n_classes, label_vocabulary, weight_column, loss_reduction, False)
        parts = [linear_part(feature_columns, optimizer, sparse_combiner)]
        super().__init__(model_fn_for(head, parts), model_dir, config, None, warm_start_from)


class LinearRegressor(Estimator):
    def __init__(
        self,
        feature_columns: Any,
        model_dir: StrPath | None = None,
        label_dimension: int = 1,
        weight_column: Any = None,
        optimizer: Any = "Ftrl",
        config: RunConfig | None = None,
        partitioner: Any = None,
        warm_start_from: Any = None,
        loss_reduction: str = Reduction.SUM,
        sparse_combiner: str = "sum",
    ) -> None:
        parts = [linear_part(feature_columns, optimizer, sparse_combiner)]
        model_fn = model_fn_for(Head(label_dimension, weight_column, loss_reduction, False), parts)
        super().__init__(model_fn, model_dir, config, None, warm_start_from)


class DNNClassifier(Estimator):
    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Any,
        model_dir: StrPath | None = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Sequence[str] | None = None,
        optimizer: Any = "Adagrad",
        activation_fn: Any = "relu",
        dropout: float | None = None,
        input_layer_partitioner: Any = None,
        config: RunConfig | None = None,
        warm_start_from: Any = None,
        loss_reduction: str = Reduction.SUM,
        batch_norm: bool = False,
    ) -> None:
        head = ClassHead(n_classes, label_vocabulary, weight_column, loss_reduction, False)
        layers = (hidden_units, activation_fn, dropout, batch_norm)
        parts = [network_part(feature_columns, optimizer, *layers)]
        super().__init__(model_fn_for(head, parts), model_dir, config, None, warm_start_from)


class DNNRegressor(Estimator):
    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Any,
        model_dir: StrPath | None = None,
        label_dimension: int = 1,
        weight_column: Any = None,
        optimizer: Any = "Adagrad",
        activation_fn: Any = "relu",
        dropout: float | None = None,
        input_layer_partitioner: Any = None,
        config: RunConfig | None = None,
        warm_start_from: Any = None,
        loss_reduction: str = Reduction.SUM,
        batch_norm: bool = False,
    ) -> None:
        layers = (hidden_units, activation_fn, dropout, batch_norm)
        parts = [network_part(feature_columns, optimizer, *layers)]
        model_fn = model_fn_for(Head(label_dimension, weight_column, loss_reduction, False), parts)
        super().__init__(model_fn, model_dir, config, None, warm_start_from)


class DNNLinearCombinedClassifier(Estimator):
    """Wide and deep: the logits of a linear model and of a network, added."""

    def __init__(
        self,
        model_dir: StrPath | None = None,
        linear_feature_columns: Any = None,
        linear_optimizer: Any = "Ftrl",
        dnn_feature_columns: Any = None,
        dnn_optimizer: Any = "Adagrad",
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Any = "relu",
        dnn_dropout: float | None = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Sequence[str] | None = None,
        input_layer_partitioner: Any = None,
        config: RunConfig | None = None,
        warm_start_from: Any = None,
        loss_reduction: str = Reduction.SUM,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
    ) -> None:
        parts: list[ModelPart] = []
        if linear_feature_columns:
            wide = (linear_feature_columns, linear_optimizer, linear_sparse_combiner)
            parts.append(linear_part(*wide, highest_rate=_COMBINED_LINEAR_RATE))
        if dnn_feature_columns:
            deep = (dnn_feature_columns, dnn_optimizer, dnn_hidden_units, dnn_activation_fn)
            parts.append(network_part(*deep, dnn_dropout, batch_norm, rate=_COMBINED_NETWORK_RATE))
        head = ClassHead(n_classes, label_vocabulary, weight_column, loss_reduction, False)
        super().__init__(model_fn_for(head, parts), model_dir, config, None, warm_start_from)
