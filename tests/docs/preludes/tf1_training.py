import numpy as np

people = {"job": np.array(["cook", "pilot"] * 16), "city": np.array(["Oslo", "Lima"] * 16)}
labels = np.array([0, 1] * 16)
