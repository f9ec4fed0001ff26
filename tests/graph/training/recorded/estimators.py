"""Estimators and tf.contrib: cases for TensorFlow 1.15, the last release that has both."""

import tempfile

import numpy as np

COUNT, RNG = 20, np.random.RandomState(0)
FEATURES = {
    "size": RNG.randn(COUNT, 2).astype(np.float32),
    "age": RNG.randint(0, 60, (COUNT, 1)).astype(np.int32),
    "job": np.array(list("wxyz"), object)[RNG.randint(0, 4, COUNT)],
    "weight": RNG.rand(COUNT, 1).astype(np.float32),
}
BINARY, CLASSES = RNG.randint(0, 2, COUNT), RNG.randint(0, 3, COUNT)
NUMBERS = RNG.randn(COUNT).astype(np.float32)


def set_weights(tf):
    """Return a hook that replaces the random initial weights."""

    class SetWeights(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            for seed, weight in enumerate(sorted(tf.trainable_variables(), key=lambda v: v.name)):
                start = 0.3 * np.random.RandomState(seed).randn(*weight.shape.as_list())
                weight.load(start, session)

    return SetWeights()


def weight_names(model):
    """Leave out the optimizers' variables, which TensorFlow names after its partitions."""
    endings = ("weight", "weights", "bias", "biases", "kernel")
    return " ".join(name for name in model.get_variable_names() if name.endswith(endings))


def case_core(tf):
    def batches(labels, epochs=1):
        return tf.estimator.inputs.numpy_input_fn(FEATURES, labels, 8, epochs, shuffle=False)

    def outcome(kind, labels, **arguments):
        with tempfile.TemporaryDirectory() as folder:
            model = kind(model_dir=folder, **arguments)
            model.train(batches(labels, None), steps=5, hooks=[set_weights(tf)])
            model.train(batches(labels, 2))
            predicted = list(model.predict(batches(None)))
            return weight_names(model), model.evaluate(batches(labels)), predicted[-1]

    kinds, models = tf.feature_column, tf.estimator
    size = kinds.numeric_column("size", 2)
    age = kinds.bucketized_column(kinds.numeric_column("age"), [18, 30])
    job = kinds.categorical_column_with_hash_bucket("job", 7)
    wide = [size, age, job, kinds.crossed_column([age, "job"], 13)]
    deep = [size, kinds.embedding_column(job, 2)]
    both = {"linear_feature_columns": wide, "dnn_feature_columns": deep, "dnn_hidden_units": [3]}
    named = {"feature_columns": wide, "n_classes": 3, "label_vocabulary": ["a", "b", "c"]}
    return [
        outcome(models.LinearClassifier, BINARY, feature_columns=wide, weight_column="weight"),
        outcome(models.LinearClassifier, np.array(["a", "b", "c"])[CLASSES], **named),
        outcome(models.LinearRegressor, NUMBERS, feature_columns=wide),
        outcome(models.DNNClassifier, CLASSES, feature_columns=deep, hidden_units=[4], n_classes=3),
        outcome(
            models.DNNRegressor, NUMBERS, feature_columns=deep, hidden_units=[4], batch_norm=True
        ),
        outcome(models.DNNLinearCombinedClassifier, BINARY, **both),
    ]


def case_contrib(tf):
    def outcome(kind, labels, **arguments):
        def input_fn():
            features = {name: tf.constant(value) for name, value in FEATURES.items()}
            places = [[row, 0] for row in range(COUNT)]
            features["job"] = tf.SparseTensor(places, features["job"], [COUNT, 1])
            return features, tf.constant(labels)

        with tempfile.TemporaryDirectory() as folder:
            model = kind(model_dir=folder, **arguments)
            model.fit(input_fn=input_fn, steps=5, monitors=[set_weights(tf)])
            predicted = np.array(list(model.predict(input_fn=input_fn)))
            return weight_names(model), model.evaluate(input_fn=input_fn, steps=1), predicted

    kinds, models = tf.contrib.layers, tf.contrib.learn
    size = kinds.real_valued_column("size", 2)
    age = kinds.bucketized_column(kinds.real_valued_column("age"), [18, 30])
    job, known = kinds.sparse_column_with_hash_bucket("job", 9), ["x", "y"]
    wide = [size, age, job, kinds.crossed_column([job, age], 13)]
    embedded = kinds.embedding_column(kinds.sparse_column_with_keys("job", known), 2)
    deep = [size, age, embedded, kinds.one_hot_column(job)]
    clipped = {"feature_columns": wide, "n_classes": 3, "gradient_clip_norm": 0.1}
    return [
        outcome(models.LinearClassifier, BINARY, feature_columns=wide),
        outcome(models.LinearClassifier, CLASSES, **clipped),
        outcome(models.LinearRegressor, NUMBERS, feature_columns=wide, weight_column_name="weight"),
        outcome(models.DNNClassifier, CLASSES, feature_columns=deep, hidden_units=[4], n_classes=3),
        outcome(models.DNNRegressor, NUMBERS, feature_columns=deep, hidden_units=[4, 3]),
    ]


def case_contrib_model_fn(tf):
    def model_fn(x, y, mode, params):
        start, penalty = tf.ones_initializer(), layers.l2_regularizer(0.1)
        guess = layers.fully_connected(x, 1, None, None, None, start, penalty)[:, 0]
        loss = tf.losses.mean_squared_error(y, guess) + tf.losses.get_regularization_loss()
        step = tf.train.get_global_step()
        train_op = layers.optimize_loss(loss, step, params["rate"], "Adagrad", clip_gradients=1.0)
        return {"guess": guess}, loss, train_op

    layers, x = tf.contrib.layers, FEATURES["size"]
    with tempfile.TemporaryDirectory() as folder:
        model = tf.contrib.learn.Estimator(model_fn, folder, params={"rate": 0.1})
        model.fit(x, NUMBERS, steps=4)
        error = tf.contrib.learn.MetricSpec(tf.metrics.mean_absolute_error, "guess")
        return model.evaluate(x, NUMBERS, metrics={"error": error}), list(model.predict(x))[:2]


def case_contrib_networks(tf):
    layers, images = tf.contrib.layers, np.random.RandomState(1).randn(3, 6, 6, 2).astype("f4")
    training = tf.placeholder(tf.bool, ())
    norm = {"is_training": training, "decay": 0.5, "scale": True}
    net = layers.conv2d(images, 2, 3, normalizer_fn=layers.batch_norm, normalizer_params=norm)
    net = layers.avg_pool2d(layers.conv2d(layers.max_pool2d(net, 2), 2, [2, 2]), 2, 1)
    net = layers.batch_norm(layers.flatten(net), updates_collections=None, **norm)
    steps = tf.unstack(tf.reshape(net, [3, 4, 2]), axis=1)
    outputs, _ = tf.contrib.rnn.static_rnn(tf.contrib.rnn.LSTMCell(3), steps, dtype=tf.float32)
    targets, weights = CLASSES[:12].reshape(3, 4), BINARY[:12].reshape(3, 4).astype("f4")
    given = tf.constant(targets), tf.constant(weights)
    losses = [
        tf.contrib.seq2seq.sequence_loss(tf.stack(outputs, 1), *given, time, batch)
        for time in (True, False)
        for batch in (True, False)
    ]
    by_step = outputs, list(targets.T), list(weights.T)
    losses.append(tf.contrib.legacy_seq2seq.sequence_loss_by_example(*by_step))
    updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    with tf.control_dependencies(updates):
        step = tf.train.GradientDescentOptimizer(0.1).minimize(losses[0])
    with tf.Session() as sess:
        sess.run(tf.global_variables_initializer())
        set_weights(tf).after_create_session(sess, None)
        sess.run(step, {training: True})
        values = sess.run({v.name: v for v in tf.global_variables()})
        return len(updates), values, sess.run(losses, {training: False})


def case_contrib_limits_of_zero(tf):
    with tempfile.TemporaryDirectory() as folder:
        model = tf.contrib.learn.LinearRegressor([tf.contrib.layers.real_valued_column("")], folder)
        return [
            model.fit(FEATURES["weight"], NUMBERS, **{limit: 0}).get_variable_value("global_step")
            for limit in ("max_steps", "steps", "max_steps")
        ]
