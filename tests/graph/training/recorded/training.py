"""Optimizers, layers, losses, metrics, inputs and columns: cases for TensorFlow 2.21."""

import tempfile

import numpy as np


def randn(*shape, seed=0):
    return np.random.RandomState(seed).randn(*shape).astype(np.float32)


def names(items):
    return " ".join(item.name for item in items)


def start(tf, set_weights=False):
    sess = tf.Session()
    sess.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    sess.run(tf.tables_initializer())
    for seed, weight in enumerate(tf.trainable_variables() if set_weights else ()):
        weight.load(0.3 * randn(*weight.shape.as_list(), seed=seed), sess)
    return sess


def failure(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__
    return "none"


def case_optimizers(tf):
    train, results = tf.train, []
    for optimizer in [
        train.GradientDescentOptimizer(0.1),
        train.MomentumOptimizer(0.1, 0.9),
        train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
        train.AdagradOptimizer(0.1, 0.2),
        train.AdadeltaOptimizer(1.0, 0.9, 1e-3),
        train.RMSPropOptimizer(0.05, momentum=0.3),
        train.RMSPropOptimizer(0.05, momentum=0.2, centered=True),
        train.AdamOptimizer(0.1, 0.8, 0.9, 1e-3),
        train.FtrlOptimizer(0.3, -0.4, 0.2, 0.1, 0.2, l2_shrinkage_regularization_strength=0.1),
        train.FtrlOptimizer(0.3, l1_regularization_strength=1.0, accum_name="sum", beta=0.3),
        train.ProximalGradientDescentOptimizer(0.1, 0.2, 0.3),
        train.ProximalAdagradOptimizer(0.1, 0.1, 0.2, 0.3),
    ]:
        with tf.Graph().as_default(), tf.variable_scope("model"):
            table = tf.get_variable("table", initializer=randn(4, 2))
            scale, ids = tf.Variable(randn(2, seed=1), name="scale"), tf.placeholder(tf.int32, None)
            loss = tf.reduce_sum(tf.square(tf.gather(table, ids) * scale - 1))
            step = optimizer.minimize(loss, train.get_or_create_global_step())
            sess, variables = start(tf), tf.global_variables()
            for batch in ([0, 0, 2], [2, 3], [3, 0, 3]):
                sess.run(step, {ids: batch})
            results.append([names([step, *variables]), sess.run(variables)])
    return results


def case_schedules(tf):
    train, step = tf.train, tf.placeholder(tf.int64, [])
    rates = [
        train.exponential_decay(0.1, step, 3, 0.5),
        train.natural_exp_decay(0.1, step, 3, 0.5, staircase=True),
        train.inverse_time_decay(0.1, step, 3, 0.5, staircase=True),
        train.polynomial_decay(0.1, step, 5, 0.01, 2.0),
        train.polynomial_decay(0.1, step, 5, 0.01, 0.5, cycle=True),
        train.cosine_decay(0.1, step, 8, 0.1),
        train.cosine_decay_restarts(0.1, step, 3, 2.0, 0.5, 0.1),
        train.piecewise_constant(step, [2, 7], [1.0, 0.5, 0.1]),
    ]
    return np.array([start(tf).run(rates, {step: n}) for n in (0, 2, 5, 7, 8, 13)])


def case_moving_averages(tf):
    weight = tf.Variable([1.0, 2.0], name="w")
    tripled = tf.multiply(weight, 3.0, name="tripled")
    averages = tf.train.ExponentialMovingAverage(0.9, num_updates=3)
    update, sess = averages.apply([weight, tripled]), start(tf)
    for _ in range(3):
        sess.run(weight.assign_add([1.0, 1.0]))
        sess.run(update)
    return sess.run(tf.global_variables()), sorted(averages.variables_to_restore())


def case_layers(tf):
    layers, penalties = tf.layers, tf.keras.regularizers
    x, training = tf.constant(randn(4, 6, 6, 2)), tf.placeholder(tf.bool, [])
    net = layers.conv2d(x, 3, 3, padding="same", kernel_regularizer=penalties.l2(0.1))
    net = layers.batch_normalization(net, training=training, momentum=0.5)
    net = layers.conv2d(layers.max_pooling2d(net, 2, 2), 2, (2, 1), dilation_rate=2, use_bias=False)
    net = layers.flatten(layers.dense(layers.average_pooling2d(net, 2, 1, "same"), 4, tf.tanh))
    first = layers.dense(layers.dropout(net), 3, name="fc", activity_regularizer=penalties.l1(0.1))
    shared = layers.dense(net, 3, name="fc", reuse=True)
    loss = tf.reduce_mean(tf.square(first)) + tf.losses.get_regularization_loss()
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        step = tf.train.GradientDescentOptimizer(0.05).minimize(loss)
    sess = start(tf, set_weights=True)
    losses = [sess.run([loss, step], {training: True})[0] for _ in range(3)]
    return names([*tf.global_variables(), shared]), losses, sess.run(shared, {training: False})


def case_keras_layers(tf):
    layers, x = tf.keras.layers, tf.constant(randn(4, 3))
    dense = layers.Dense(2, "relu", kernel_regularizer=tf.keras.regularizers.l2(0.1))
    model = tf.keras.Sequential([layers.Dense(2, input_shape=(3,)), layers.Dense(1, "sigmoid")])
    outputs = [dense(x), dense(x), model(x), layers.Embedding(5, 2)(tf.constant([[1, 4]]))]
    values = start(tf, set_weights=True).run([outputs, dense.losses])
    return names(tf.trainable_variables()), names(model.weights), values


def case_losses(tf):
    losses, keras, logits = tf.losses, tf.keras.losses, tf.constant(randn(4, 3))
    ids, weights = np.array([0, 2, 1, 1]), np.array([[1], [0], [2], [3]], np.float32)
    labels, chances = np.eye(3, dtype=np.float32)[ids], tf.nn.softmax(logits)
    reductions = ("NONE", "SUM", "MEAN", "SUM_OVER_BATCH_SIZE")
    results = [
        losses.mean_squared_error(labels, logits, weights, reduction=getattr(losses.Reduction, r))
        for r in reductions
    ]
    results += [
        losses.absolute_difference(labels, logits, weights),
        losses.huber_loss(labels, logits, weights, 0.5),
        losses.hinge_loss(labels, logits),
        losses.log_loss(labels, chances),
        losses.sigmoid_cross_entropy(labels, logits, weights, 0.1),
        losses.softmax_cross_entropy(labels, logits, weights[:, 0], 0.1),
        losses.sparse_softmax_cross_entropy(ids[:, None], logits, weights),
        keras.sparse_categorical_crossentropy(ids, chances),
        keras.Huber(0.5)(labels, logits, weights),
        keras.MeanSquaredError(reduction="none")(labels[:, 0], logits[:, :1]),
    ]
    kinds = ("mae", "msle", "hinge", "kld", "binary_crossentropy", "categorical_crossentropy")
    return start(tf).run(results + [getattr(keras, kind)(labels, 1 * chances) for kind in kinds])


def case_metrics(tf):
    metrics, rng = tf.metrics, np.random.RandomState(0)
    labels, scores, weights = (tf.placeholder(tf.float32, [None]) for _ in range(3))
    classes = tf.round(scores)
    updates = [
        metrics.accuracy(labels, classes, weights)[1],
        metrics.precision(labels, classes, weights)[1],
        metrics.recall(labels, classes)[1],
        metrics.auc(labels, scores)[1],
        metrics.auc(labels, scores, weights, 50, curve="PR")[1],
        metrics.root_mean_squared_error(labels, scores, weights)[1],
        metrics.false_negatives(labels, classes, weights)[1],
    ]
    sess, results = start(tf), [names(tf.local_variables())]
    for _ in range(2):
        feed = {labels: rng.randint(0, 2, 30), scores: rng.rand(30).round(1), weights: rng.rand(30)}
        results.append(np.array(sess.run(updates, feed)))
    return results


def case_datasets(tf):
    def words():
        for count in range(1, 5):
            yield list(range(count)), f"w{count}"

    def drain(dataset):
        iterator, sess, found = tf.data.make_initializable_iterator(dataset), start(tf), []
        sess.run(iterator.initializer, {size: 3})
        element = iterator.get_next()
        while (end := failure(lambda: found.append(sess.run(element)))) == "none":
            pass
        return [*found, end]

    make, size = tf.data.Dataset, tf.placeholder(tf.int64, [])
    numbers, ragged = make.range(7), make.from_generator(words, (tf.int32, tf.string), ([None], []))
    with tempfile.NamedTemporaryFile() as file:
        file.write(b'header\n1,"a,b",2.5\r\n,c,\n')
        file.flush()
        lines = tf.data.TextLineDataset(file.name).skip(1)
        datasets = [
            numbers.batch(3, drop_remainder=True).repeat(2),
            numbers.map(lambda n: (n * size, {"next": n + 1})).skip(2).take(3),
            numbers.filter(lambda n: tf.equal(n % 2, 0)).batch(size),
            numbers.flat_map(make.range).shard(3, 1).batch(9),
            numbers.concatenate(make.range(10, 4, -3))
            .cache()
            .repeat(2)
            .batch(4)
            .unbatch()
            .batch(30),
            make.zip((numbers, make.from_tensors([1.0, 2.0]).repeat())).batch(5),
            ragged.padded_batch(3, ([None], [])),
            ragged.batch(2),
            lines.map(lambda line: tf.decode_csv(line, [[7], [""], [0.0]])).batch(5),
        ]
        return [drain(dataset) for dataset in datasets]


def case_queues(tf):
    rows = tf.train.slice_input_producer([randn(5), list("abcde")], num_epochs=2, shuffle=False)
    batch = tf.train.batch({"x": rows[0], "y": rows[1]}, 4, allow_smaller_final_batch=True)
    number = tf.train.slice_input_producer([np.arange(9)], num_epochs=1)
    shuffled = tf.train.shuffle_batch(number, 3, 20, 5, num_threads=2)
    sess, coord = start(tf), tf.train.Coordinator()
    threads = tf.train.start_queue_runners(sess, coord)
    results = [sess.run(batch) for _ in range(3)]
    results.append(np.sort(np.concatenate([sess.run(shuffled) for _ in range(3)])))
    results += [failure(lambda: sess.run(batch)), failure(lambda: sess.run(shuffled))]
    coord.request_stop()
    coord.join(threads)
    return results, names([*tf.local_variables(), shuffled])


def case_summaries(tf):
    x = tf.constant(randn(2, 3, 3, 1))
    with tf.name_scope("scope"):
        tf.summary.histogram("values", x)
        tf.summary.scalar("my loss", tf.reduce_sum(x))
        tf.summary.scalar("my loss", 2, family="family")
        tf.summary.image("pixels", x)
    values = tf.Summary.FromString(start(tf).run(tf.summary.merge_all())).value
    histogram = values[0].histo
    buckets = np.array(histogram.bucket), np.array(histogram.bucket_limit[:-1])
    return [(value.tag, value.simple_value, value.image.height) for value in values], buckets


def case_feature_columns(tf):
    kinds, places = tf.feature_column, [[0, 0], [0, 1], [2, 0]]
    features = {
        "size": tf.constant(randn(3, 2)),
        "word": tf.constant(["a", "", "zz"]),
        "tags": tf.SparseTensor(places, ["x", "y", "z"], [3, 2]),
        "weight": tf.SparseTensor(places, [2.0, 0.5, 3.0], [3, 2]),
        "id": tf.constant([[1, -1], [3, 3], [0, 9]], tf.int64),
    }
    size = kinds.numeric_column("size", 2, normalizer_fn=lambda x: 2 * x)
    ranges = kinds.bucketized_column(size, [0.0, 1.0])
    hashed = kinds.categorical_column_with_hash_bucket("word", 11)
    tags = kinds.categorical_column_with_vocabulary_list("tags", ["y"], num_oov_buckets=3)
    ids = kinds.categorical_column_with_identity("id", 4, default_value=0)
    weighted = kinds.weighted_categorical_column(tags, "weight")
    crosses = [
        kinds.crossed_column(["word", "tags"], 97),
        kinds.crossed_column([ranges, kinds.crossed_column([tags, ids], 10)], 53, hash_key=7),
    ]
    linear = kinds.linear_model(features, [size, ranges, hashed, weighted, *crosses], 2, "mean")
    embedded = kinds.embedding_column(weighted, 3, "sqrtn", max_norm=0.2)
    dense = kinds.input_layer(features, [size, ranges, embedded, kinds.indicator_column(ids)])
    step = tf.train.AdagradOptimizer(0.1).minimize(tf.nn.l2_loss(linear) + tf.nn.l2_loss(dense))
    sess = start(tf, set_weights=True)
    sess.run(step)
    return names(tf.trainable_variables()), sess.run([linear, dense])
