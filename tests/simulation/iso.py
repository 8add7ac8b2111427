"""Rule `iso` in plain float64, as docs/rules-and-codecs.md writes it. It shares no code with the broker."""

import numpy as np


def evened(s):
    if not s.any():
        return s
    peak = np.abs(s).max()
    tall = s.shape[0] > s.shape[1]
    x = (s.T if tall else s) / peak
    norm = np.linalg.norm(x)
    x = x / norm
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (2.0315 * a @ a - 4.7750 * a) @ x
    return (x.T if tall else x) * (norm / np.linalg.norm(x)) * peak


class IsoReference:
    """One tensor's memory. `tile` is its tiles' rows and columns; by default it is taken whole."""

    def __init__(self, shape, lr=1.0, momentum=0.7, tile=None):
        self._lr, self._momentum, self._tile = lr, momentum, tile
        self._m = np.zeros(shape)
        self._t = 0

    @property
    def _beta(self):
        return min(self._momentum, max(0, self._t - 1) / (self._t + 2))

    def step(self, g):
        self._t += 1
        beta = self._beta
        mix = beta / self._momentum if self._momentum else self._t > 1
        m = beta * self._m + g
        s = g + beta * m
        if m.ndim < 2 or not m.size or 1 in (len(m), m[0].size):
            self._m = m
            return self._lr * s
        idle = ~g.reshape(len(g), -1).any(axis=1)
        m[idle] = self._m[idle]
        s[idle] = 0
        self._m = m
        s = s.reshape(len(s), -1)
        f = np.empty_like(s)
        rows, columns = self._tile or s.shape
        for row in range(0, s.shape[0], rows):
            for column in range(0, s.shape[1], columns):
                tile = np.s_[row : row + rows, column : column + columns]
                f[tile] = evened(s[tile])
        return (self._lr * (s + mix * (f - s))).reshape(g.shape)

    def amend(self, late):
        self._m = self._m + late
        return self._lr * (1 + self._beta) * late
