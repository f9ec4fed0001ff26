"""`save`, and `python -m stepgate.replay`."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from stepgate import replay, tf
from stepgate.adapters.bundle import read_bundle
from stepgate.adapters.graph.bundle import load

VERSION_1 = Path(__file__).with_name("step-v1.zip")


def save_faulty_step(sess, agent, path):
    x, w = tf.placeholder(tf.float32, [None, 2], name="x"), tf.Variable([[1.0], [2.0]])
    noisy = tf.matmul(x[:, ::-1], w) * tf.random_uniform([], 1, 2)
    body = lambda i, h: (i + 1, tf.cond(i > 0, lambda: h * w[0], lambda: h))  # noqa: E731
    hidden = tf.while_loop(lambda i, h: i < 2, body, [0, noisy])[1]
    loss = tf.reduce_mean(tf.log(hidden, name="culprit"))
    train = tf.train.AdamOptimizer().minimize(loss)
    sess.run(tf.global_variables_initializer())
    agent.at["before_update"] = lambda frame: path.write_bytes(frame.save()) and None
    sess.run(train, {x: [[1, 1], [0, 0]]})


def test_a_saved_step_has_every_value_of_the_run(sess, agent, tmp_path):
    save_faulty_step(sess, agent, tmp_path / "step")
    frame = load(read_bundle(tmp_path / "step"))
    nodes = [node for node in frame.nodes() if not node.why_not and node.role != "variable"]
    names = [out.name for node in nodes for out in node.outputs if out.dtype != "variant"]
    assert len(names) > 30
    for name in names:
        np.testing.assert_array_equal(frame.read(name), agent.frame.read(name))


def test_convolutions_are_saved_with_their_windows(sess, agent, tmp_path):
    image = tf.random_normal([1, 6, 6, 1])
    features = tf.nn.conv2d(image, tf.ones([2, 2, 1, 1]), [1, 2, 2, 1], "SAME")
    pooled = tf.nn.max_pool(features, [1, 2, 2, 1], [1, 1, 1, 1], "VALID")
    value = sess.run(pooled)
    (tmp_path / "step").write_bytes(agent.frame.save())
    np.testing.assert_array_equal(load(read_bundle(tmp_path / "step")).read(pooled.name), value)


def test_the_program_names_the_op_and_its_line(sess, agent, tmp_path):
    save_faulty_step(sess, agent, tmp_path / "step")
    command = [sys.executable, "-m", "stepgate.replay", tmp_path / "step"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "at op culprit: Log made 1 -Inf: 1 of 2 inputs is 0" in result.stdout
    assert 'tf.log(hidden, name="culprit")' in result.stdout


def test_the_program_ends_quietly_when_its_reader_has_gone(sess, agent, tmp_path):
    save_faulty_step(sess, agent, tmp_path / "step")
    command = [sys.executable, "-m", "stepgate.replay", tmp_path / "step"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_failed_op_fails_again(sess, agent, tmp_path):
    x = tf.placeholder(tf.float32)
    with pytest.raises(tf.errors.InvalidArgumentError):
        sess.run(tf.matmul(x, x, name="bad"), {x: np.ones((2, 3))})
    (tmp_path / "step").write_bytes(agent.frame.save())
    text = "\n".join(replay.report(tmp_path / "step"))
    assert "at op bad: InvalidArgumentError: Matrix size-incompatible" in text
    assert "float32[2, 3]" in text


def test_a_file_of_version_1_still_replays():
    assert "at op culprit: Log made 1 -Inf" in "\n".join(replay.report(VERSION_1))


def edited(path, **changes):
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            is_manifest = name == "manifest.json"
            new.writestr(name, json.dumps({**json.loads(data), **changes}) if is_manifest else data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: None, "Cannot read"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-50]), "not a whole step"),
        (lambda path: edited(path, content={"graph": 1}), "not a whole step"),
        (lambda path: edited(path, version=2), "newer Stepgate"),
        (lambda path: edited(path, framework="os"), "does not know it"),
    ],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, capsys, damage, message):
    damage(tmp_path / "step")
    assert replay.main([str(tmp_path / "step")]) == 2
    assert message in capsys.readouterr().err
