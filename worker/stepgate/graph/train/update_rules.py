"""The arithmetic of each optimizer, on arrays: whole variables or some of their rows."""

from typing import Any

import numpy as np

from stepgate.graph.train.update_ops import UpdateRule

Array = Any
Arrays = tuple[Array, ...]


def _descend(var: Array, grad: Array, rate: Array) -> Arrays:
    return (var - rate * grad,)


def _momentum(var: Array, accum: Array, grad: Array, rate: Array, momentum: Array) -> Arrays:
    accum = accum * momentum + grad
    return var - rate * accum, accum


def _nesterov(var: Array, accum: Array, grad: Array, rate: Array, momentum: Array) -> Arrays:
    accum = accum * momentum + grad
    return var - (grad * rate + accum * momentum * rate), accum


def _adagrad(var: Array, accum: Array, grad: Array, rate: Array) -> Arrays:
    accum = accum + grad * grad
    return var - rate * grad / np.sqrt(accum), accum


def _adadelta(var: Array, accum: Array, accum_update: Array, grad: Array, *settings: Any) -> Arrays:
    rate, rho, epsilon = settings
    accum = accum * rho + grad * grad * (1 - rho)
    update = np.sqrt(accum_update + epsilon) / np.sqrt(accum + epsilon) * grad
    return var - rate * update, accum, accum_update * rho + update * update * (1 - rho)


def _rmsprop(var: Array, rms: Array, mom: Array, grad: Array, *settings: Any) -> Arrays:
    rate, decay, momentum, epsilon = settings
    rms = rms + (grad * grad - rms) * (1 - decay)
    mom = mom * momentum + rate * grad / np.sqrt(rms + epsilon)
    return var - mom, rms, mom


def _centered(var: Array, rms: Array, mean: Array, mom: Array, grad: Array, *rest: Any) -> Arrays:
    rate, decay, momentum, epsilon = rest
    mean = mean + (grad - mean) * (1 - decay)
    var, rms, mom = _rmsprop(var, rms, mom, grad, rate, decay, momentum, epsilon - mean * mean)
    return var, rms, mean, mom


def _adam(var: Array, m: Array, v: Array, grad: Array, *settings: Any) -> Arrays:
    rate, beta1, beta2, epsilon, beta1_power, beta2_power = settings
    m = m + (grad - m) * (1 - beta1)
    v = v + (grad * grad - v) * (1 - beta2)
    corrected_rate = rate * np.sqrt(1 - beta2_power) / (1 - beta1_power)
    return var - m * corrected_rate / (np.sqrt(v) + epsilon), m, v


def _ftrl(var: Array, accum: Array, linear: Array, grad: Array, *settings: Any) -> Arrays:
    rate, power, l1, l2, shrinkage, beta = settings
    grown = accum + grad * grad
    scale = grown**-power
    linear = linear + grad + 2 * shrinkage * var - (scale - accum**-power) / rate * var
    pulled = (np.sign(linear) * l1 - linear) / ((scale + beta) / rate + 2 * l2)
    # Written so that a NaN reaches the weight, where it can be seen.
    return np.where(np.abs(linear) <= l1, 0, pulled), grown, linear


def _proximal(var: Array, grad: Array, rate: Array, l1: Array, l2: Array) -> Arrays:
    moved = var - rate * grad
    return (np.sign(moved) * np.maximum(np.abs(moved) - rate * l1, 0) / (1 + rate * l2),)


def _proximal_adagrad(var: Array, accum: Array, grad: Array, rate: Array, *rest: Any) -> Arrays:
    accum = accum + grad * grad
    return *_proximal(var, grad, rate / np.sqrt(accum), *rest), accum


GRADIENT_DESCENT = UpdateRule("GradientDescent", _descend, slots=0)
MOMENTUM = UpdateRule("Momentum", _momentum, slots=1)
NESTEROV = UpdateRule("NesterovMomentum", _nesterov, slots=1)
ADAGRAD = UpdateRule("Adagrad", _adagrad, slots=1)
ADADELTA = UpdateRule("Adadelta", _adadelta, slots=2)
RMSPROP = UpdateRule("RMSProp", _rmsprop, slots=2)
CENTERED_RMSPROP = UpdateRule("CenteredRMSProp", _centered, slots=3)
ADAM = UpdateRule("Adam", _adam, slots=2, every_row=True)
LAZY_ADAM = UpdateRule("LazyAdam", _adam, slots=2)
FTRL = UpdateRule("Ftrl", _ftrl, slots=2)
PROXIMAL = UpdateRule("ProximalGradientDescent", _proximal, slots=0)
PROXIMAL_ADAGRAD = UpdateRule("ProximalAdagrad", _proximal_adagrad, slots=1)
