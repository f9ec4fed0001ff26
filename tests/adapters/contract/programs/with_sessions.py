"""The contract's model as a TF1 graph: `with_sessions.py ADDRESS graph|stock`."""

import sys

import common

if STOCK := sys.argv[2] == "stock":
    import tensorflow.compat.v1 as tf
    from tensorflow.python import debug as tf_debug
else:
    from stepgate import set_epoch, tf, tf_debug


def train(address, batches):
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, [None, None], name="x")
        y = tf.placeholder(tf.float32, [None, 1], name="y")
        w = tf.Variable(common.START, name="w")
        features = tf.log(x, name="log")  # line: log
        loss = tf.reduce_mean(tf.square(tf.matmul(features, w) - y), name="loss")
        update = tf.train.GradientDescentOptimizer(common.RATE).minimize(loss)
        sess = plain = tf.Session()
        sess.run(tf.global_variables_initializer())
        if address:
            sess = tf_debug.TensorBoardDebugWrapperSession(sess, address)
        for step, (inputs, targets) in enumerate(batches):
            if address and not STOCK:
                set_epoch(step // common.STEPS_PER_EPOCH)
                common.tell(step)
            result = sess.run([update, loss], {x: inputs, y: targets})
            if isinstance(result, Exception):  # TensorFlow's own wrapper returns an op's error.
                raise result
            if step + 1 == common.HEALTHY_STEPS:
                common.report(plain.run(w))


common.main(train)
