"""Flags, logging and files."""

import pytest

from stepgate import tf

SCRIPT = """
from stepgate import tf
tf.app.flags.DEFINE_float("rate", 0.1, "How fast to learn.")
tf.flags.DEFINE_string(flag_name="log_dir", default_value="logs", docstring="Where to write.")
def main(argv):
    tf.logging.set_verbosity(tf.logging.INFO)
    for count in range(4):
        tf.logging.log_every_n(tf.logging.INFO, "count %d", 2, count)
    print(tf.flags.FLAGS.rate, tf.flags.FLAGS.log_dir, argv[1:])
tf.app.run()
"""


def test_a_script_gets_its_flags_and_logs(lab):
    script = lab.python("-c", SCRIPT, "--rate=0.5", "rest")
    assert script.finish() == "0.5 logs ['rest']\n"
    assert script.stderr == "INFO:tensorflow:count 0\nINFO:tensorflow:count 2\n"


def test_a_bad_flag_is_named_and_help_lists_the_flags(lab):
    bad, helped = lab.python("-c", SCRIPT, "--rate=fast"), lab.python("-c", SCRIPT, "--help")
    assert bad.wait() == 1
    assert "--rate=fast" in bad.stderr
    assert "Traceback" not in bad.stderr
    assert "How fast to learn." in helped.finish()


def test_files_raise_tensorflows_errors(tmp_path):
    tf.gfile.MakeDirs(tmp_path / "a" / "b")
    with tf.gfile.GFile(tmp_path / "a" / "notes", "w") as file:
        file.write("text")
    with pytest.raises(tf.errors.AlreadyExistsError):
        tf.gfile.Rename(tmp_path / "a" / "b", tmp_path / "a" / "notes")
    tf.gfile.DeleteRecursively(tmp_path / "a")
    with pytest.raises(tf.errors.NotFoundError):
        tf.gfile.ListDirectory(tmp_path / "a")
