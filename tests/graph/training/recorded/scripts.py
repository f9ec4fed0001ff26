"""Ordinary training scripts, made small: cases for TensorFlow 2.21."""

import glob
import tempfile

import numpy as np

from tests.graph.training.recorded.training import failure, names, randn, start

IDS = np.random.RandomState(0).randint(0, 6, (3, 5))


def trained(tf, loss, optimizer, feeds=None, also=()):
    step = optimizer.minimize(loss)
    sess = start(tf, set_weights=True)
    losses = [sess.run([loss, step], feeds)[0] for _ in range(3)]
    return names(tf.global_variables()), losses, sess.run(also, feeds)


def case_convnet(tf):
    x, y = tf.placeholder("float", [None, 64]), tf.placeholder(tf.int64, [None])
    training = tf.placeholder_with_default(False, ())
    net = tf.layers.conv2d(tf.reshape(x, [-1, 8, 8, 1]), 3, [3, 3], padding="same")
    net = tf.nn.relu(tf.layers.batch_normalization(net, training=training))
    net = tf.layers.max_pooling2d(inputs=net, pool_size=[2, 2], strides=2)
    net = tf.reshape(net, [-1, np.prod(net.get_shape()[1:])])
    logits = tf.layers.dense(tf.layers.dropout(net, 0.0, training=training), units=4)
    loss = tf.losses.sparse_softmax_cross_entropy(labels=y, logits=logits)
    accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), y), "float"))
    feeds = {x: randn(4, 64), y: [0, 1, 3, 2], training: True}
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        step = tf.train.MomentumOptimizer(0.01, 0.9).minimize(loss)
    sess = start(tf, set_weights=True)
    losses = [sess.run([step, loss], feeds)[1] for _ in range(3)]
    return losses, sess.run([accuracy, logits], {**feeds, training: False})


def case_autoencoder(tf):
    x = tf.constant(randn(2, 6, 6, 1))
    code = tf.layers.conv2d(x, 2, 3, 2, "same", activation=tf.nn.elu)
    same = tf.layers.conv2d_transpose(code, 1, 3, strides=2, padding="same", activation=tf.tanh)
    valid = tf.layers.conv2d_transpose(code, 2, (2, 1), (2, 3), use_bias=False, name="up")
    first = tf.layers.Conv2DTranspose(1, 3, 2, data_format="channels_first")
    loss = tf.reduce_mean(tf.pow(x - same, 2)) + tf.nn.l2_loss(valid)
    shapes = str([same.shape.as_list(), valid.shape.as_list()])
    return shapes, first.name, trained(tf, loss, tf.train.RMSPropOptimizer(0.01), also=[same])


def case_gan(tf):
    def critic(x, reuse=False):
        with tf.variable_scope("critic", reuse=reuse):
            return tf.layers.dense(tf.layers.dense(x, 4, tf.nn.leaky_relu), 1)

    with tf.variable_scope("generator"):
        fake = tf.layers.dense(tf.constant(randn(5, 2)), 3, tf.tanh)
    real = tf.constant(randn(5, 3, seed=1))
    on_real, on_fake, mixed = critic(real), critic(fake, True), 0.3 * real + 0.7 * fake
    slopes = tf.norm(tf.gradients(critic(mixed, True), [mixed])[0], axis=1)
    losses = {
        "critic": tf.reduce_mean(on_fake - on_real) + 10 * tf.reduce_mean((slopes - 1.0) ** 2),
        "generator": -tf.reduce_mean(on_fake),
    }
    steps = [
        tf.train.AdamOptimizer(0.01, beta1=0.5).minimize(loss, var_list=tf.trainable_variables(s))
        for s, loss in losses.items()
    ]
    clips = [w.assign(tf.clip_by_value(w, -0.4, 0.4)) for w in tf.trainable_variables("critic")]
    sess = start(tf, set_weights=True)
    for step in [steps[0], clips, steps[1]] * 2:
        sess.run(step)
    return names(tf.global_variables()), sess.run(losses)


def case_word2vec(tf):
    words, labels = tf.constant([0, 3, 3, 5]), tf.constant([[1], [2], [4], [0]])
    table, weights = (tf.Variable(tf.random_uniform([6, 3], -1.0, 1.0)) for _ in range(2))
    sampled = ([2, 5], np.full((4, 1), 0.5, "f4"), [0.3, 0.2])
    inputs = tf.nn.embedding_lookup(table, words)
    loss = tf.nn.nce_loss(weights, tf.Variable(tf.zeros([6])), labels, inputs, 2, 6, 1, sampled)
    unit = table / tf.sqrt(tf.reduce_sum(tf.square(table), 1, keep_dims=True))
    near = tf.matmul(tf.nn.embedding_lookup(unit, [1]), unit, transpose_b=True)
    text = (
        tf.compat.as_str(b"caf\xc3\xa9"),
        tf.compat.as_bytes("\xe9").hex(),
        tf.compat.as_text("a"),
    )
    return text, trained(tf, tf.reduce_mean(loss), tf.train.AdagradOptimizer(1.0), also=[near])


def case_k_means(tf):
    points = tf.constant(randn(12, 2))
    centers = tf.Variable(tf.slice(points, [0, 0], [3, -1]))
    gaps = tf.subtract(tf.expand_dims(points, 0), tf.expand_dims(centers, 1))
    owner = tf.argmin(tf.reduce_sum(tf.square(gaps), 2), 0)
    members = [tf.reshape(tf.where(tf.equal(owner, c)), [1, -1]) for c in range(3)]
    means = [tf.reduce_mean(tf.gather(points, m), reduction_indices=[1]) for m in members]
    update = tf.assign(centers, tf.concat(means, 0))
    sess = start(tf)
    return [sess.run([update, owner]) for _ in range(3)]


def case_char_rnn(tf):
    cells = tf.nn.rnn_cell
    x, keep = tf.placeholder(tf.int32, [None, None]), tf.placeholder(tf.float32)
    layers = [cells.BasicLSTMCell(3), cells.DropoutWrapper(cells.GRUCell(2), output_keep_prob=keep)]
    cell = cells.MultiRNNCell(layers)
    first = cell.zero_state(tf.shape(x)[0], tf.float32)
    inputs = tf.nn.embedding_lookup(tf.get_variable("embedding", [6, 2]), x[:, :-1])
    outputs, last = tf.nn.dynamic_rnn(cell, inputs, initial_state=first)
    loss = tf.losses.sparse_softmax_cross_entropy(x[:, 1:], tf.layers.dense(outputs, 6))
    grads, _ = tf.clip_by_global_norm(tf.gradients(loss, tf.trainable_variables()), 0.1)
    step = tf.train.AdamOptimizer(0.05).apply_gradients(zip(grads, tf.trainable_variables()))  # noqa: B905
    sess = start(tf, set_weights=True)
    state, losses = sess.run(first, {x: IDS}), []
    for _ in range(3):
        value, state, _ = sess.run([loss, last, step], {x: IDS, keep: 1.0, first: state})
        losses.append(value)
    sizes = str([cell.state_size, cell.output_size, outputs.shape.as_list()])
    return names(tf.trainable_variables()), sizes, losses, state[0].c, state


def case_padded_sequences(tf):
    cells, x, lengths = tf.nn.rnn_cell, tf.constant(randn(3, 4, 2)), [4, 2, 0]
    peeping = cells.LSTMCell(3, use_peepholes=True, num_proj=2, cell_clip=0.2, proj_clip=0.05)
    both = tf.nn.bidirectional_dynamic_rnn(peeping, cells.GRUCell(2), x, lengths, dtype=tf.float32)
    joined = cells.BasicLSTMCell(2, 0.5, state_is_tuple=False, name="joined")
    major = tf.nn.dynamic_rnn(joined, x, dtype=tf.float32, time_major=True, scope="major")
    loss = tf.add_n([tf.nn.l2_loss(t) for t in tf.nest.flatten([both, major])])
    return trained(tf, loss, tf.train.GradientDescentOptimizer(0.1), also=[both, major])


def case_unrolled_cells(tf):
    cells, steps = tf.nn.rnn_cell, tf.unstack(tf.constant(randn(2, 3, 2)), 3, 1)
    cell = cells.ResidualWrapper(cells.BasicRNNCell(2, activation=tf.nn.relu))
    plain = tf.nn.static_rnn(cell, steps, dtype=tf.float32, sequence_length=[3, 1])
    both = tf.nn.static_bidirectional_rnn(
        cells.LSTMCell(2), cells.BasicLSTMCell(1), steps, dtype=tf.float32
    )
    by_hand = cells.GRUCell(2)
    state = by_hand.zero_state(2, tf.float32)
    with tf.variable_scope("RNN"):
        for step in steps:
            _, state = by_hand(step, state)
            tf.get_variable_scope().reuse_variables()
    with tf.variable_scope("RNN", reuse=True):
        shared, _ = cells.GRUCell(2)(steps[0], state)
    again = failure(lambda: tf.nn.static_rnn(cells.BasicRNNCell(2), steps, dtype=tf.float32))
    untyped = failure(lambda: tf.nn.static_rnn(cell, steps))
    biases = start(tf).run([v for v in tf.trainable_variables() if "bias" in v.name])
    results = [plain, both, shared]
    loss = tf.add_n([tf.nn.l2_loss(t) for t in tf.nest.flatten(results)])
    optimizer = tf.train.GradientDescentOptimizer(0.1)
    return again, untyped, biases, trained(tf, loss, optimizer, also=results)


def case_tensor_array(tf):
    x, w = tf.constant(randn(4, 2)), tf.get_variable("w", [2])
    rows = tf.TensorArray(tf.float32, size=4).unstack(x * w)

    def body(i, total, out):
        total = tf.tanh(total + rows.read(i) * w)
        return i + 1, total, out.write(i, total)

    first = [0, tf.zeros([2]), tf.TensorArray(tf.float32, 0, dynamic_size=True)]
    _, _, out = tf.while_loop(lambda i, *_: i < 4, body, first)
    gaps = tf.TensorArray(tf.int32, 3, clear_after_read=False).write(2, [1, 2]).write(0, [3, 4])
    stacked = out.stack()
    also = [stacked, out.size(), gaps.stack(), gaps.gather([2, 0]), gaps.read(2)]
    beyond = failure(lambda: tf.Session().run(tf.TensorArray(tf.int32, 1).write(1, 5).stack()))
    optimizer = tf.train.GradientDescentOptimizer(0.1)
    return beyond, trained(tf, tf.nn.l2_loss(stacked), optimizer, also=also)


def case_event_file(tf):
    w = tf.Variable([1.0, 2.0], name="w")
    with tf.name_scope("stats"):
        tf.summary.scalar("mean", tf.reduce_mean(w))
        tf.summary.histogram("w", w)
    with tempfile.TemporaryDirectory() as folder:
        sess = start(tf)
        writer = tf.summary.FileWriter(folder, sess.graph)
        writer.add_summary(sess.run(tf.summary.merge_all()), 7)
        writer.close()
        events = list(tf.train.summary_iterator(*glob.glob(folder + "/events*")))
    values = [[e.step, v.tag, v.simple_value] for e in events for v in e.summary.value]
    return values, [node.name for node in sess.graph_def.node if node.op == "ScalarSummary"]


def case_pipeline(tf):
    data = tf.data.Dataset.from_tensor_slices(({"x": randn(7, 2)}, np.arange(7) % 3))
    data = data.map(lambda f, y: (f["x"] * 2, tf.one_hot(y, 3))).repeat(2).batch(4).prefetch(1)
    x, y = tf.data.make_one_shot_iterator(data).get_next()
    loss = tf.reduce_mean(
        tf.nn.softmax_cross_entropy_with_logits(labels=y, logits=tf.layers.dense(x, 3))
    )
    return trained(tf, loss, tf.train.AdamOptimizer(0.1))


def case_layer_names(tf):
    x = tf.zeros([1, 2])
    layers = [tf.layers.Dense(1), tf.layers.Dense(1), tf.layers.Dense(1, name="own")]
    for layer in reversed(layers):
        layer(x)
    tf.layers.dense(x, 1)
    return names([*layers, tf.layers.Dense(1)]), names(layer.kernel for layer in layers)


def case_nests(tf):
    pairs = tf.nest.map_structure(lambda a, b: a + b, {"a": (1, 2)}, {"a": (10, 20)})
    uneven = failure(lambda: tf.nest.map_structure(max, [1, 2], [1]))
    return pairs, uneven, failure(lambda: tf.nest.pack_sequence_as([0], [1, 2]))


def case_idioms(tf):
    x, w, image = tf.constant(randn(3, 2)), tf.Variable(randn(2, 2)), tf.constant(randn(1, 4, 4, 1))
    penalty = tf.keras.regularizers.l2(l=0.1)
    dense = tf.keras.layers.Dense(2, batch_input_shape=(None, 2), kernel_regularizer=penalty)
    fetches = [
        w[0].assign([5.0, 6.0]),
        tf.assign(w[:, tf.size(w) // 4], [7.0, 8.0]),
        w.assign_add(delta=w * 2),
        tf.foldr(lambda a, b: a * 2 + b, x),
        tf.layers.average_pooling2d(image, image.shape[1:3], 1),
        tf.layers.conv2d(image, 1, np.array([2, 2])),
        tf.losses.cosine_distance(x, x, dim=1),
        [dense(x), dense.losses],
    ]
    sess = start(tf, set_weights=True)
    return isinstance(w.assign(w, read_value=False), tf.Operation), list(map(sess.run, fetches))
