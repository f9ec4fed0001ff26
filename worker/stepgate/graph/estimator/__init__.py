"""Estimators and feature columns, under tf.estimator and tf.contrib.learn."""
