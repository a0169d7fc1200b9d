"""The reference for ema_decay."""

import torch


class Float64Average:
    def __init__(self, params, decay, whole=lambda x: x.detach().to("cpu", copy=True)):
        self.params, self.decay, self.whole = list(params), decay, whole
        self.values = self.weights()

    def weights(self):
        return [self.whole(param).double() for param in self.params]

    def update(self):
        pairs = zip(self.values, self.weights(), strict=True)
        self.values = [self.decay * old + (1 - self.decay) * weight for old, weight in pairs]

    def check(self, found, rtol=1e-6):
        torch.testing.assert_close([x.double() for x in found], self.values, rtol=rtol, atol=1e-6)

    def check_weights(self):
        self.check(self.weights(), rtol=max(1e-6, torch.finfo(self.params[0].dtype).eps / 2))
