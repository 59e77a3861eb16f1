"""The Gumbel-max draw. The device makes the noise, and a pass brings it along with its logits."""

from collections.abc import Iterable

import numpy as np
import torch

from outrider.backends.torch.device import Device
from outrider.system.arrays import FloatArray

_KEPT_ROWS = 256


class NoisyDraws:
    """A draw that was not expected gets the same noise, after a wait of its own."""

    def __init__(self, device: Device) -> None:
        self._device, self._vocab_size = device, 0
        self._expected: dict[int, None] = {}
        self._rows: dict[int, int] = {}
        self._noise = torch.empty(_KEPT_ROWS, 0)

    def expect(self, keys: Iterable[int], vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._expected.update(dict.fromkeys(keys))

    def send_for_noise(self) -> None:
        """Of the keys that are expected. It has arrived once the device has been waited for."""
        keys, self._expected = list(self._expected)[-_KEPT_ROWS:], {}
        if not keys:
            return
        if self._noise.shape[1] != self._vocab_size:
            self._noise, self._rows = self._device.on_host(_KEPT_ROWS, self._vocab_size), {}
        if len(self._rows) + sum(key not in self._rows for key in keys) > _KEPT_ROWS:
            self._rows = {}
        if new := [key for key in keys if key not in self._rows]:
            rows = range(len(self._rows), len(self._rows) + len(new))
            halves = self._device.on_host(len(new), 2, dtype=torch.int32)
            halves.numpy().view("<u8")[:, 0] = new
            sent = halves.to(self._device.place, non_blocking=True)
            noise = self._device.kernels.gumbel(sent, self._vocab_size)
            self._noise[rows.start : rows.stop].copy_(noise, non_blocking=True)
            self._rows.update(zip(new, rows, strict=True))

    def draw(self, logits: FloatArray, temperature: float, floor: float, key: int) -> int:
        if key not in self._rows or self._noise.shape[1] != len(logits):
            self.expect([key], len(logits))
            with self._device.current():
                self.send_for_noise()
                self._device.wait()
        scores = self._noise.numpy()[self._rows[key]] * np.float32(temperature)
        scores += logits
        token = scores.argmax()
        if logits[token] < floor:
            token = np.where(logits >= floor, scores, -np.inf).argmax()
        return int(token)
