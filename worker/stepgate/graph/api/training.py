"""The names of `tf` for training: optimizers, inputs, layers, summaries and estimators."""

import functools
from typing import Any

from stepgate.graph.app import flags as _flags
from stepgate.graph.app import gfile as _gfile
from stepgate.graph.app import logging as _logging
from stepgate.graph.app.logging import get_logger
from stepgate.graph.base.namespace import Namespace
from stepgate.graph.data import dataset, iterator, producers, text
from stepgate.graph.data.queues import FIFOQueue, PaddingFIFOQueue, RandomShuffleQueue
from stepgate.graph.data.text import decode_csv
from stepgate.graph.estimator import (
    canned,
    column_kinds,
    columns,
    contrib_columns,
    evaluation,
    inputs,
    learn,
    learn_canned,
    spec,
)
from stepgate.graph.estimator.estimator import Estimator
from stepgate.graph.layers import (
    base,
    cells,
    core,
    keras_losses,
    lookup,
    recurrent,
    scoped,
    sequence_losses,
)
from stepgate.graph.layers import contrib as contrib_layers
from stepgate.graph.layers import losses as _losses
from stepgate.graph.layers import metrics as _metrics
from stepgate.graph.op_api.namespaces import nn
from stepgate.graph.train import (
    checkpoint_file,
    checkpoint_state,
    coordinator,
    event_file,
    global_step,
    hooks,
    monitored_session,
    moving_averages,
    optimizers,
    queue_runner,
    saver,
    saving_hooks,
    scaffold,
    schedules,
    session_run_hook,
    summary_ops,
    supervisor,
    train_ops,
)
from stepgate_common.events import Event, HistogramProto, Summary

__all__ = [
    "Event",
    "FIFOQueue",
    "HistogramProto",
    "PaddingFIFOQueue",
    "RandomShuffleQueue",
    "Summary",
    "app",
    "contrib",
    "data",
    "decode_csv",
    "estimator",
    "feature_column",
    "flags",
    "get_logger",
    "gfile",
    "keras",
    "layers",
    "logging",
    "losses",
    "metrics",
    "summary",
    "train",
]


def _from(module: Any, names: str) -> dict[str, Any]:
    """Pick members of a module; "new=old" gives one another name."""
    return {n.partition("=")[0]: getattr(module, n.rpartition("=")[2]) for n in names.split()}


flags = Namespace("tf.flags", **_flags.NAMES)
app = Namespace("tf.app", flags=flags, run=_flags.run)
logging = Namespace(
    "tf.logging",
    **_from(_logging, "DEBUG INFO WARN ERROR FATAL set_verbosity get_verbosity flush"),
    **_from(_logging, "debug info warning warn=warning error fatal"),
    **_from(_logging, "log log_if log_every_n log_first_n"),
)
gfile = Namespace(
    "tf.gfile",
    **_from(_gfile, "GFile FastGFile=GFile Open=GFile Exists IsDirectory ListDirectory Glob"),
    **_from(_gfile, "MakeDirs MkDir Copy Rename Remove DeleteRecursively"),
)

_HOOKS = {
    **_from(session_run_hook, "SessionRunHook SessionRunArgs SessionRunContext SessionRunValues"),
    **_from(hooks, "StopAtStepHook NanTensorHook NanLossDuringTrainingError LoggingTensorHook"),
    **_from(hooks, "FeedFnHook FinalOpsHook SecondOrStepTimer"),
    **_from(saving_hooks, "CheckpointSaverHook CheckpointSaverListener"),
    **_from(saving_hooks, "StepCounterHook SummarySaverHook"),
}
_STEPS = _from(global_step, "create_global_step get_global_step get_or_create_global_step")
_READERS = _from(checkpoint_state, "load_checkpoint load_variable list_variables")
_RUNNERS = _from(queue_runner, "QueueRunner add_queue_runner start_queue_runners")

train = Namespace(
    "tf.train",
    **_from(optimizers, "Optimizer GradientDescentOptimizer MomentumOptimizer AdagradOptimizer"),
    **_from(optimizers, "AdadeltaOptimizer RMSPropOptimizer AdamOptimizer FtrlOptimizer"),
    **_from(optimizers, "ProximalGradientDescentOptimizer ProximalAdagradOptimizer"),
    **_from(schedules, "exponential_decay natural_exp_decay inverse_time_decay polynomial_decay"),
    **_from(schedules, "cosine_decay cosine_decay_restarts piecewise_constant"),
    **_from(schedules, "piecewise_constant_decay=piecewise_constant"),
    **_from(global_step, "global_step assert_global_step"),
    **_from(checkpoint_state, "latest_checkpoint get_checkpoint_state update_checkpoint_state"),
    **_from(checkpoint_state, "checkpoint_exists remove_checkpoint"),
    **_from(coordinator, "Coordinator LooperThread"),
    **_from(monitored_session, "MonitoredTrainingSession MonitoredSession"),
    **_from(monitored_session, "SingularMonitoredSession ChiefSessionCreator"),
    **_from(producers, "batch batch_join shuffle_batch shuffle_batch_join limit_epochs"),
    **_from(producers, "input_producer slice_input_producer"),
    **_from(producers, "range_input_producer string_input_producer"),
    **_HOOKS,
    **_STEPS,
    **_READERS,
    **_RUNNERS,
    queue_runner=Namespace("tf.train.queue_runner", **_RUNNERS),
    ExponentialMovingAverage=moving_averages.ExponentialMovingAverage,
    NewCheckpointReader=checkpoint_file.CheckpointReader,
    Saver=saver.Saver,
    Scaffold=scaffold.Scaffold,
    Supervisor=supervisor.Supervisor,
    summary_iterator=event_file.summary_iterator,
)
summary = Namespace(
    "tf.summary",
    **_from(summary_ops, "scalar histogram image merge merge_all"),
    **_from(event_file, "FileWriter FileWriterCache"),
    Event=Event,
    Summary=Summary,
)
data = Namespace(
    "tf.data",
    **_from(dataset, "Dataset AUTOTUNE"),
    **_from(dataset.Dataset, "make_one_shot_iterator make_initializable_iterator"),
    Iterator=iterator.Iterator,
    TextLineDataset=text.TextLineDataset,
    get_output_shapes=lambda dataset_or_iterator: dataset_or_iterator.output_shapes,
    get_output_types=lambda dataset_or_iterator: dataset_or_iterator.output_types,
    experimental=Namespace("tf.data.experimental", AUTOTUNE=dataset.AUTOTUNE),
)

layers = Namespace("tf.layers", Layer=base.ScopedLayer, **scoped.CLASSES, **scoped.FUNCTIONS)
_CELLS = {
    **_from(cells, "RNNCell BasicRNNCell BasicLSTMCell LSTMCell LSTMStateTuple GRUCell"),
    **_from(cells, "MultiRNNCell DropoutWrapper ResidualWrapper"),
}
_UNROLLED = _from(recurrent, "static_rnn static_bidirectional_rnn")
# Cells are layers, which are built on tf.nn, so they join it here.
vars(nn).update(
    _UNROLLED,
    **_from(recurrent, "dynamic_rnn bidirectional_dynamic_rnn"),
    rnn_cell=Namespace("tf.nn.rnn_cell", **_CELLS),
)
losses = Namespace(
    "tf.losses",
    **_from(_losses, "absolute_difference mean_squared_error huber_loss hinge_loss log_loss"),
    **_from(_losses, "sigmoid_cross_entropy softmax_cross_entropy sparse_softmax_cross_entropy"),
    **_from(_losses, "cosine_distance compute_weighted_loss Reduction add_loss get_losses"),
    **_from(_losses, "get_regularization_loss get_regularization_losses get_total_loss"),
)
metrics = Namespace(
    "tf.metrics",
    **_from(_metrics, "mean accuracy precision recall auc"),
    **_from(_metrics, "mean_absolute_error mean_squared_error root_mean_squared_error"),
    **_from(_metrics, "true_positives true_negatives false_positives false_negatives"),
)

_KERAS_LAYERS = {layer.__name__: layer for layer in scoped.SHARED_LAYERS.values()}
keras = Namespace(
    "tf.keras",
    Sequential=base.Sequential,
    models=Namespace("tf.keras.models", Sequential=base.Sequential),
    layers=Namespace(
        "tf.keras.layers",
        **_KERAS_LAYERS,
        **_from(core, "Activation Embedding"),
        Layer=base.Layer,
        MaxPool2D=_KERAS_LAYERS["MaxPooling2D"],
        AvgPool2D=_KERAS_LAYERS["AveragePooling2D"],
    ),
    losses=Namespace("tf.keras.losses", **keras_losses.NAMES),
    activations=Namespace("tf.keras.activations", get=lookup.activation, **lookup.ACTIVATIONS),
    regularizers=Namespace("tf.keras.regularizers", L1L2=lookup.L1L2, **lookup.REGULARIZERS),
    initializers=Namespace(
        "tf.keras.initializers",
        get=lookup.initializer,
        **lookup.INITIALIZERS,
        **{name.title().replace("_", ""): make for name, make in lookup.INITIALIZERS.items()},
    ),
)

feature_column = Namespace(
    "tf.feature_column",
    **_from(column_kinds, "numeric_column bucketized_column crossed_column embedding_column"),
    **_from(column_kinds, "categorical_column_with_hash_bucket categorical_column_with_identity"),
    **_from(column_kinds, "categorical_column_with_vocabulary_list"),
    **_from(column_kinds, "weighted_categorical_column indicator_column"),
    **_from(columns, "input_layer linear_model"),
)
_INPUTS = _from(inputs, "numpy_input_fn pandas_input_fn")
estimator = Namespace(
    "tf.estimator",
    **_from(spec, "EstimatorSpec ModeKeys RunConfig"),
    **_from(evaluation, "TrainSpec EvalSpec train_and_evaluate"),
    **_from(canned, "LinearClassifier LinearRegressor DNNClassifier DNNRegressor"),
    **_from(canned, "DNNLinearCombinedClassifier"),
    **_HOOKS,
    Estimator=Estimator,
    inputs=Namespace("tf.estimator.inputs", **_INPUTS),
)

_LEARN_INPUTS = {name: inputs.shuffled_by_default(make) for name, make in _INPUTS.items()}
contrib = Namespace(
    "tf.contrib",
    framework=Namespace("tf.contrib.framework", **_STEPS, **_READERS),
    rnn=Namespace("tf.contrib.rnn", **_CELLS, **_UNROLLED),
    seq2seq=Namespace("tf.contrib.seq2seq", sequence_loss=sequence_losses.sequence_loss),
    legacy_seq2seq=Namespace(
        "tf.contrib.legacy_seq2seq", **_from(sequence_losses, "sequence_loss_by_example")
    ),
    opt=Namespace("tf.contrib.opt", LazyAdamOptimizer=optimizers.LazyAdamOptimizer),
    layers=Namespace(
        "tf.contrib.layers",
        **_from(contrib_columns, "real_valued_column crossed_column embedding_column"),
        **_from(contrib_columns, "sparse_column_with_hash_bucket sparse_column_with_keys"),
        **_from(contrib_columns, "sparse_column_with_integerized_feature"),
        **_from(contrib_columns, "weighted_sparse_column one_hot_column"),
        **_from(contrib_layers, "fully_connected flatten dropout variance_scaling_initializer"),
        **_from(contrib_layers, "xavier_initializer xavier_initializer_conv2d=xavier_initializer"),
        **_from(contrib_layers, "l1_regularizer l2_regularizer l1_l2_regularizer"),
        **_from(contrib_layers, "conv2d convolution2d=conv2d max_pool2d avg_pool2d batch_norm"),
        apply_regularization=contrib_layers.apply_regularization,
        bucketized_column=column_kinds.bucketized_column,
        input_from_feature_columns=columns.input_from_feature_columns,
        linear=functools.partial(contrib_layers.fully_connected, activation_fn=None),
        optimize_loss=train_ops.optimize_loss,
    ),
    learn=Namespace(
        "tf.contrib.learn",
        **_from(learn, "Estimator=LearnEstimator MetricSpec NotFittedError SKCompat"),
        **_from(learn_canned, "LinearClassifier=LearnLinearClassifier"),
        **_from(learn_canned, "LinearRegressor=LearnLinearRegressor"),
        **_from(learn_canned, "DNNClassifier=LearnDNNClassifier DNNRegressor=LearnDNNRegressor"),
        **_from(learn_canned, "DNNLinearCombinedClassifier=LearnDNNLinearCombinedClassifier"),
        **_from(spec, "ModelFnOps=EstimatorSpec ModeKeys RunConfig"),
        **_from(contrib_columns, "infer_real_valued_columns_from_input"),
        io=Namespace("tf.contrib.learn.io", **_LEARN_INPUTS),
        monitors=Namespace("tf.contrib.learn.monitors", **_from(evaluation, "ValidationMonitor")),
    ),
)
