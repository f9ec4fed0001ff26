"""What is a spike, on losses of many shapes."""

import numpy as np
import pytest

from stepgate.agent.spikes import SpikeDetector

STEPS = np.arange(3000)


def falling(start, end, pace=200):
    return end + (start - end) * np.exp(-STEPS / pace)


def hard_examples(rng, size):
    """A classifier that has all but converged: now and then one row is badly wrong."""
    margins = rng.normal(falling(0, 7)[:, None], falling(0.1, 2.5)[:, None], (len(STEPS), size))
    return np.logaddexp(0, -margins).mean(1)


HEALTHY = {
    "language model": lambda rng: falling(11, 2.5) + rng.normal(0, 0.05, len(STEPS)),
    "warm-up": lambda rng: (
        2 + 3 * np.minimum(STEPS / 60, 1) * np.exp(-STEPS / 300) + rng.normal(0, 0.02, len(STEPS))
    ),
    "batches of 1": lambda rng: falling(5, 0.3) * rng.chisquare(1, len(STEPS)),
    "batches of 2": lambda rng: hard_examples(rng, 2),
    "batches of 16": lambda rng: hard_examples(rng, 16),
    "near zero": lambda rng: falling(2, 1e-5, 50) * rng.lognormal(0, 0.5, len(STEPS)),
    "through zero": lambda rng: falling(3, -5) + rng.normal(0, 0.2, len(STEPS)),
    "around zero": lambda rng: np.sin(STEPS / 40) / 5 + rng.normal(0, 0.05, len(STEPS)),
    "no noise": lambda rng: falling(1, 0.1) * (1 + (STEPS == 900) / 100),
    "a term that starts late": lambda rng: (STEPS > 500) * rng.uniform(0.9, 1.1, len(STEPS)),
}


def spikes(losses):
    detector = SpikeDetector()
    return [step for step, loss in enumerate(losses.tolist()) if detector.add(loss)]


@pytest.mark.parametrize("shape", HEALTHY)
def test_it_is_quiet_on_a_healthy_loss_and_finds_a_spike_planted_in_it(shape):
    for seed in range(10):
        losses = HEALTHY[shape](np.random.default_rng(seed))
        assert spikes(losses) == [], seed
        losses[2000] = losses.max() + 6 * np.ptp(losses)
        assert spikes(losses) == [2000], seed


def test_a_spike_need_not_pass_the_first_loss():
    losses = HEALTHY["language model"](np.random.default_rng(0))
    losses[1500] = 5
    assert spikes(losses) == [1500]


def test_an_early_spike_and_a_later_one_are_both_found_and_an_aftermath_is_not():
    losses = falling(2.3, 0.003, 8)
    losses[80:90], losses[400] = np.geomspace(28, 1, 10), 9
    assert spikes(losses) == [80, 400]


def test_a_climb_over_a_few_steps_is_one_spike_and_a_new_level_is_accepted():
    losses = HEALTHY["language model"](np.random.default_rng(0))
    losses[1500:] += np.minimum(0.4 * 2.0 ** np.arange(10), 40)[np.minimum(STEPS[:1500], 9)]
    (found,) = spikes(losses)
    assert 1500 <= found <= 1504
