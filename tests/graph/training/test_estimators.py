"""How estimators count steps, resume, call their inputs and refuse bad arguments."""

import tracemalloc

import numpy as np
import pytest

from stepgate import tf

X = np.linspace(-1, 1, 12).reshape(-1, 1)
Y = (X[:, 0] > 0).astype(int)


def input_fn():
    return {"x": tf.constant(X)}, tf.constant(Y)


@pytest.fixture(params=["contrib", "core"])
def make(request, tmp_path):
    """Makes a classifier on one model directory."""
    models = tf.contrib.learn if request.param == "contrib" else tf.estimator
    columns = [tf.feature_column.numeric_column("x")]
    return lambda **arguments: models.LinearClassifier(columns, tmp_path, **arguments)


def steps(model):
    return model.get_variable_value("global_step")


def test_steps_add_up_and_max_steps_is_a_total(make):
    calls = []

    def counted():
        calls.append(1)
        return input_fn()

    assert steps(make().fit(input_fn=counted, steps=3)) == 3
    assert steps(make().train(counted, steps=2)) == 5
    assert steps(make().fit(input_fn=counted, max_steps=7)) == 7
    assert steps(make().fit(input_fn=counted, max_steps=7)) == 7
    assert len(calls) == 3


def test_resuming_gives_the_same_weights_as_one_call(make, tmp_path):
    def weights(model):
        return [model.get_variable_value(name) for name in model.get_variable_names()]

    at_once = weights(make().train(input_fn, steps=6))
    (tmp_path / "checkpoint").unlink()
    make().train(input_fn, steps=2)
    np.testing.assert_equal(weights(make().train(input_fn, steps=4)), at_once)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_fn": input_fn, "steps": 1, "max_steps": 1}, "both steps and max_steps"),
        ({"input_fn": input_fn, "steps": -1}, "steps > 0"),
        ({"input_fn": input_fn, "x": X}, "both input_fn and x"),
        ({"input_fn": input_fn, "batch_size": 2}, "both input_fn and batch_size"),
        ({}, "Either x or input_fn"),
        ({"x": input_fn}, "as input_fn="),
        ({"x": {"x": X}, "y": Y[:3]}, "same length"),
        ({"x": {"z": X}, "y": Y}, "'x' is not in features"),
        ({"x": {"x": np.ones((12, 3))}, "y": Y}, "takes 1 per example"),
        ({"x": {"x": X}}, "need labels"),
    ],
)
def test_bad_arguments_are_named(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make().fit(**arguments)


def test_a_label_out_of_range_is_named(make):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"n_classes - 1 = 1.* one is 2"):
        make().fit({"x": X}, 2 * Y, steps=1)


def test_a_truncated_checkpoint_is_not_trained_over(make, tmp_path):
    make().train(input_fn, steps=1)
    (tmp_path / "model.ckpt-1.variables").write_bytes(b"PK")
    with pytest.raises(tf.errors.DataLossError, match="truncated"):
        make().train(input_fn, steps=1)
    assert make().latest_checkpoint().endswith("model.ckpt-1")


def test_only_the_newest_checkpoints_are_kept_across_calls(make, tmp_path):
    config = tf.estimator.RunConfig(save_checkpoints_steps=1, keep_checkpoint_max=2)
    make(config=config).train(input_fn, steps=3).train(input_fn, steps=3)
    assert {path.stem for path in tmp_path.glob("*.variables")} == {"model.ckpt-5", "model.ckpt-6"}


def test_predicting_leaves_the_default_graph_alone(make):
    graph, predictions = (
        tf.get_default_graph(),
        make().train(input_fn, steps=1).predict(input_fn=input_fn),
    )
    next(predictions)
    assert tf.get_default_graph() is graph
    assert len(list(predictions)) == len(X) - 1


def test_a_bare_matrix_is_fitted_and_predicted(tmp_path):
    learn = tf.contrib.learn
    config = learn.RunConfig(tf_random_seed=1)
    columns = learn.infer_real_valued_columns_from_input(X)
    model = learn.DNNClassifier([8], columns, tmp_path, optimizer="Adam", config=config)
    with pytest.raises(learn.NotFittedError):
        model.predict(X)
    model.fit(X, Y, steps=200, batch_size=6)
    assert list(model.predict(X)) == list(model.predict(X, batch_size=5, as_iterable=False)) == [*Y]
    assert np.shape(list(model.predict_proba(X))) == (12, 2)


def test_train_and_evaluate_ends_with_the_last_checkpoint(make):
    def dataset():
        return tf.data.Dataset.from_tensor_slices(({"x": X}, Y)).batch(4).repeat()

    specs = tf.estimator.TrainSpec(dataset, max_steps=20), tf.estimator.EvalSpec(dataset, steps=3)
    results, _ = tf.estimator.train_and_evaluate(make(), *specs)
    assert (results["global_step"], results["accuracy"]) == (20, 1)


def test_a_validation_monitor_stops_training_early(make):
    monitor = tf.contrib.learn.monitors.ValidationMonitor(
        input_fn=lambda: ({"x": -X}, Y), every_n_steps=2, early_stopping_rounds=4
    )
    model = make(config=tf.estimator.RunConfig(save_checkpoints_steps=1))
    model.fit(input_fn=input_fn, steps=100, monitors=[monitor])
    assert (monitor.best_step, steps(model)) == (1, 5)


def test_a_wide_models_step_allocates_nothing_of_its_size(tmp_path):
    class Measure(tf.train.SessionRunHook):
        def before_run(self, run_context):
            tracemalloc.start()

        def after_run(self, run_context, run_values):
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    peaks, buckets = [], 2_000_000
    model = tf.estimator.LinearClassifier(
        [tf.feature_column.crossed_column("ab", buckets)], tmp_path
    )
    model.fit({"a": np.arange(12), "b": Y}, Y, steps=5, monitors=[Measure()])
    assert peaks[-1] < buckets / 10
    weights = model.get_variable_value("linear/linear_model/a_X_b/weights")
    assert np.count_nonzero(weights) == 12
