"""Random ops, dropout, candidate samplers and initializers."""

import numpy as np
import pytest

from stepgate import tf
from tests.graph.marks import needs_bfloat16

COUNT = 20_000
DRAWS = [
    lambda seed: tf.random_normal([5], seed=seed),
    lambda seed: tf.truncated_normal([5], seed=seed),
    lambda seed: tf.random_uniform([5], seed=seed),
    lambda seed: tf.random_uniform([5], 0, 10**6, tf.int64, seed),
    lambda seed: tf.random_shuffle(tf.range(20), seed),
    lambda seed: tf.multinomial(tf.zeros([2, 50]), 5, seed),
    lambda seed: tf.nn.dropout(tf.ones([50]), 0.5, seed=seed),
    lambda seed: tf.random_crop(tf.reshape(tf.range(10**4), [100, 100]), [2, 2], seed),
    lambda seed: tf.nn.log_uniform_candidate_sampler([[0]], 1, 9, True, 99, seed)[0],
    lambda seed: tf.glorot_uniform_initializer(seed)([2, 3]),
]


def two_runs(draw, graph_seed, op_seed):
    with tf.Session(graph=tf.Graph()) as sess:
        tf.set_random_seed(graph_seed)
        tensor = draw(op_seed)
        return [sess.run(tensor).tolist() for _ in range(2)]


@pytest.mark.parametrize("draw", DRAWS)
def test_either_seed_fixes_the_sequence(draw):
    before = np.random.get_state()[1].copy(), np.random.get_state()[2]
    for seeds in ((1, None), (None, 1)):
        first, second = two_runs(draw, *seeds)
        assert first != second
        assert two_runs(draw, *seeds) == [first, second]
    assert two_runs(draw, 1, None) != two_runs(draw, 2, None)
    assert two_runs(draw, None, None) != two_runs(draw, None, None)
    np.testing.assert_equal(np.random.get_state()[1:3], before)


@pytest.mark.parametrize(
    "dtype", [tf.float16, pytest.param(tf.bfloat16, marks=needs_bfloat16), tf.float32, tf.float64]
)
def test_distributions(sess, dtype):
    tf.set_random_seed(0)
    drawn = sess.run(
        [
            tf.random_normal([COUNT], 3.0, 2.0, dtype),
            tf.truncated_normal([COUNT], 1.0, 0.5, dtype),
            tf.random_uniform([COUNT], dtype=dtype),
        ]
    )
    assert {values.dtype for values in drawn} == {dtype.np}
    normal, truncated, uniform = (values.astype(float) for values in drawn)
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.05)
    assert np.abs(truncated - 1).max() <= 1
    assert truncated.std() == pytest.approx(0.44, abs=0.01)
    assert 0 <= uniform.min() < 0.01 and 0.99 < uniform.max() < 1


def test_scalars_and_integer_bounds(sess):
    assert sess.run(tf.truncated_normal([])).shape == ()
    assert set(sess.run(tf.random_uniform([500], -1, 2, tf.int32, seed=0))) == {-1, 0, 1}
    with pytest.raises(ValueError, match="Must specify maxval"):
        tf.random_uniform([1], dtype=tf.int32)


def test_multinomial_follows_the_logits(sess):
    picks = sess.run(tf.multinomial(tf.log([[0.0, 0.25, 0.75]]), COUNT, seed=0))[0]
    assert np.bincount(picks) / COUNT == pytest.approx([0, 0.25, 0.75], abs=0.01)


def test_dropout_and_its_gradient_share_one_mask(sess):
    x = tf.ones([400, 3])
    y = tf.nn.dropout(x, rate=0.75, noise_shape=[None, 1], seed=0)
    values, grad = sess.run([y, tf.gradients(y, x)[0]])
    assert {tuple(row) for row in values} == {(0, 0, 0), (4, 4, 4)}
    assert values.mean() == pytest.approx(1, abs=0.25)
    np.testing.assert_array_equal(grad, values)


def test_the_log_uniform_sampler_reports_what_it_draws(sess):
    sample = tf.nn.log_uniform_candidate_sampler([[0, 3, 9]], 3, COUNT, False, 10, seed=0)
    picks, expected, _ = sess.run(sample)
    assert np.bincount(picks)[[0, 3, 9]] == pytest.approx(expected[0], rel=0.1)
    distinct = tf.nn.log_uniform_candidate_sampler([[0]], 1, 10, True, 10, seed=0)[0]
    assert sorted(sess.run(distinct)) == list(range(10))


@pytest.mark.parametrize(
    ("initializer", "variance"),
    [
        (tf.glorot_uniform_initializer(0), 2 / (9 * 100)),
        (tf.glorot_normal_initializer(0), 2 / (9 * 100)),
        (tf.initializers.he_normal(0), 2 / (9 * 40)),
        (tf.initializers.lecun_uniform(0), 1 / (9 * 40)),
        (tf.variance_scaling_initializer(3, "FAN_OUT", "untruncated_normal", 0), 3 / (9 * 60)),
        (tf.uniform_unit_scaling_initializer(2.0, 0), 4 / (9 * 40)),
        (tf.random_normal_initializer(stddev=0.1, seed=0), 0.01),
        (tf.random_uniform_initializer(-3, 3, 0), 3),
    ],
)
def test_initializers_have_their_variance(sess, initializer, variance):
    assert sess.run(initializer([3, 3, 40, 60])).var() == pytest.approx(variance, rel=0.04)


def test_fixed_and_orthogonal_initializers(sess):
    assert sess.run(tf.constant_initializer([1, 2])([3])).tolist() == [1, 2, 2]
    assert sess.run(tf.ones_initializer()([2], tf.int64)).dtype == np.int64
    assert sess.run(tf.initializers.identity(2.0)([1, 2])).tolist() == [[2, 0]]
    wide = sess.run(tf.orthogonal_initializer(2.0)([3, 5]))
    np.testing.assert_allclose(wide @ wide.T, 4 * np.eye(3), atol=1e-5)
