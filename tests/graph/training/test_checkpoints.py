"""Checkpoints: their format, and what a bad one does."""

import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from stepgate import tf
from tests.graph.marks import needs_bfloat16

VERSION_1 = Path(__file__).parents[2] / "formats" / "checkpoint_v1"


class Model:
    def __init__(self, folder):
        self.variables = [
            tf.Variable([[1.5, -2.0]], name="layer/kernel"),
            tf.Variable([b"a\0", "é", b""], name="words"),
            tf.Variable(np.int64(7), name="global_step"),
        ]
        self.saver, self.sess = tf.train.Saver(), tf.Session()
        self.sess.run(tf.global_variables_initializer())
        self.saved = self.sess.run(self.variables)
        self.prefix = self.saver.save(self.sess, folder / "model")
        self.file = Path(self.prefix + ".variables")
        self.changed = [[[0.0, 0.0]], [b"x", b"y", b"z"], 0]
        for variable, value in zip(self.variables, self.changed, strict=True):
            variable.load(value, self.sess)

    def refuses(self, error, match, saver=None):
        with pytest.raises(error, match=match):
            (saver or self.saver).restore(self.sess, self.prefix)
        assert [value.tolist() for value in self.sess.run(self.variables)] == self.changed


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path)


def test_a_version_1_checkpoint_is_still_read(model):
    model.saver.restore(model.sess, VERSION_1)
    np.testing.assert_equal(model.sess.run(model.variables), model.saved)


@pytest.mark.parametrize(
    "dtype",
    ["bool", "float16", pytest.param("bfloat16", marks=needs_bfloat16), "uint8", "complex64"],
)
def test_each_type_comes_back_as_it_was(tmp_path, dtype):
    value = np.array([1, 0]).astype(tf.as_dtype(dtype).as_numpy_dtype)
    variable, sess = tf.Variable(value), tf.Session()
    sess.run(variable.initializer)
    restored = tf.Session()
    tf.train.Saver().restore(restored, tf.train.Saver().save(sess, tmp_path / "model"))
    np.testing.assert_array_equal(restored.run(variable), value, strict=True)


def test_every_truncation_is_refused(model):
    whole = model.file.read_bytes()
    for length in range(0, len(whole), 7):
        model.file.write_bytes(whole[:length])
        model.refuses(tf.errors.DataLossError, "truncated")


def test_no_flipped_byte_gives_wrong_values(model):
    whole = model.file.read_bytes()
    for index in range(len(whole)):
        model.file.write_bytes(whole[:index] + bytes([whole[index] ^ 0x41]) + whole[index + 1 :])
        try:
            model.saver.restore(model.sess, model.prefix)
        except tf.errors.DataLossError:
            continue
        np.testing.assert_equal(model.sess.run(model.variables), model.saved)


def test_foreign_files_are_refused(model):
    model.file.write_bytes(pickle.dumps({"layer/kernel": [[1.0, 2.0]]}))
    model.refuses(tf.errors.DataLossError, "not a Stepgate checkpoint")
    with model.file.open("wb") as file:
        np.savez(file, words=[1])
    model.refuses(tf.errors.DataLossError, "not a Stepgate checkpoint")
    model.file.rename(model.prefix + ".index")
    model.refuses(tf.errors.DataLossError, "written by TensorFlow")


def test_a_newer_version_is_refused(model):
    with zipfile.ZipFile(model.file, "w") as archive:
        manifest = {"format": "stepgate-checkpoint", "version": 2}
        archive.writestr("manifest.json", json.dumps(manifest))
    model.refuses(tf.errors.DataLossError, "version 2.*Upgrade")


def test_a_checkpoint_of_another_graph_changes_nothing(model):
    kernel, other = model.variables[0], tf.Variable([1, 2])
    model.refuses(tf.errors.NotFoundError, "Key Variable not", tf.train.Saver([kernel, other]))
    mismatched = tf.train.Saver({"layer/kernel": kernel, "global_step": other})
    model.refuses(tf.errors.InvalidArgumentError, r"int32 of shape \(2,\)", mismatched)


def test_a_failed_save_leaves_the_last_checkpoint_whole(model, monkeypatch, tmp_path):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.saver.save(model.sess, model.prefix)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "model.variables"]
    assert tf.train.load_variable(tmp_path, "global_step") == 7


def test_old_checkpoints_go_and_the_directory_can_move(model, tmp_path):
    saver, folder = tf.train.Saver(max_to_keep=2), tmp_path / "run"
    for step in range(4):
        saver.save(model.sess, folder / 'é "m"', step)
    moved = shutil.move(folder, tmp_path / "moved")
    assert len(os.listdir(moved)) == 3
    assert tf.train.latest_checkpoint(moved) == str(moved / 'é "m"-3')


def test_a_damaged_state_file_does_not_pass_for_an_empty_directory(model, tmp_path):
    (tmp_path / "checkpoint").write_text("model_checkpoint_pa")
    with pytest.raises(tf.errors.DataLossError, match="names no checkpoint"):
        tf.train.MonitoredSession(tf.train.ChiefSessionCreator(checkpoint_dir=tmp_path))
