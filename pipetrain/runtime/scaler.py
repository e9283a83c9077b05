"""The loss scale. Every rank holds one and feeds it the same agreed overflow flag, so all stay alike."""

from dataclasses import dataclass

from pipetrain.config.schema import AmpConfig

PATIENCE = 8  # non-finite steps in a row that a lower scale cannot help


@dataclass
class Scaler:
    scale: float
    hysteresis: int  # overflows to go before backing off
    good_steps: int = 0
    hopeless_steps: int = 0

    @classmethod
    def start(cls, amp: AmpConfig) -> "Scaler":
        return cls(amp.init_scale if amp.kind == "fp16" else 1.0, amp.hysteresis)

    def update(self, amp: AmpConfig, overflowed: bool) -> None:
        can_fall = amp.kind == "fp16" and self.scale > amp.min_scale
        self.hopeless_steps = self.hopeless_steps + 1 if overflowed and not can_fall else 0
        if amp.kind != "fp16":
            return
        if overflowed:
            self.good_steps, self.hysteresis = 0, max(self.hysteresis - 1, 0)
            if self.hysteresis == 0:
                self.scale = max(self.scale * amp.backoff_factor, amp.min_scale)
            return
        self.good_steps += 1
        if self.good_steps >= amp.growth_interval:
            self.good_steps, self.hysteresis = 0, amp.hysteresis
            if self.scale * amp.growth_factor < 2.0**127:  # it is applied in fp32
                self.scale *= amp.growth_factor
